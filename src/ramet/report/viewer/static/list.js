// A list of any length, of which only the rows in sight exist.

const SPARE_ROWS = 6;
// Browsers limit an element's height, so beyond this one pixel of scrolling passes more than one of rows.
const TALLEST_PIXELS = 8e6;

class List {
  items = [];
  place = 0;

  /** `cells` and `addressOf` take an item. */
  constructor({ kind, label, headings, rowHeight, cells, addressOf }) {
    Object.assign(this, { rowHeight, cells, addressOf });
    this.rows = el("div.rows");
    this.scroller = el("div.scroller", { tabindex: 0, role: "listbox", "aria-label": label, onscroll: () => this.draw() }, this.rows);
    this.empty = el("div.empty");
    this.node = el("div.list", { class: kind }, el("div.row.headings", headings), this.empty, this.scroller);
    new ResizeObserver(() => this.draw()).observe(this.scroller);
    const page = () => Math.floor(this.scroller.clientHeight / rowHeight);
    const by = (rows) => () => this.select(this.place + rows());
    this.keys = {
      j: by(() => 1),
      k: by(() => -1),
      ArrowDown: by(() => 1),
      ArrowUp: by(() => -1),
      PageDown: by(page),
      PageUp: by(() => -page()),
      Home: () => this.select(0),
      End: () => this.select(Infinity),
      Enter: () => this.items.length && go(addressOf(this.items[this.place])),
    };
  }

  /** Unless it is a `fresh` list, the selected row stays where it is on the screen while others arrive above it. */
  show(items, whyEmpty, fresh) {
    const before = this.place;
    const kept = fresh || !(before || this.scroller.scrollTop) ? -1 : items.indexOf(this.items[before]);
    this.items = items;
    this.place = Math.max(0, kept);
    this.rows.style.height = `${Math.min(TALLEST_PIXELS, items.length * this.rowHeight)}px`;
    this.scroller.scrollTop = kept < 0 ? 0 : this.scroller.scrollTop + ((kept - before) * this.rowHeight) / this.pace;
    fill(this.empty, !items.length && whyEmpty);
    this.draw();
  }

  get pace() {
    const [whole, seen] = [this.items.length * this.rowHeight, this.scroller.clientHeight];
    return whole > TALLEST_PIXELS ? (whole - seen) / (TALLEST_PIXELS - seen) : 1;
  }

  select(place) {
    this.place = clamp(place, 0, Math.max(0, this.items.length - 1));
    const top = this.place * this.rowHeight;
    const offset = clamp(this.scroller.scrollTop * this.pace, top + this.rowHeight - this.scroller.clientHeight, top);
    this.scroller.scrollTop = offset / this.pace;
    this.draw();
  }

  draw() {
    const { scrollTop, clientHeight } = this.scroller;
    const offset = scrollTop * this.pace;
    const first = Math.max(0, Math.floor(offset / this.rowHeight) - SPARE_ROWS);
    const inSight = this.items.slice(first, Math.ceil((offset + clientHeight) / this.rowHeight) + SPARE_ROWS);
    fill(this.rows, inSight.map((item, n) => this.row(item, first + n, scrollTop - offset)));
    this.scroller.setAttribute("aria-activedescendant", `row-${this.place}`);
  }

  row(item, place, shift) {
    const style = { top: `${place * this.rowHeight + shift}px`, height: `${this.rowHeight}px` };
    const state = { role: "option", "aria-selected": String(place === this.place), "aria-posinset": place + 1, "aria-setsize": this.items.length };
    return el("a.row", { id: `row-${place}`, href: this.addressOf(item), tabindex: -1, style, ...state }, this.cells(item));
  }
}
