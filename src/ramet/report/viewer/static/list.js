// A list of any length, of which only the rows in sight exist.

const SPARE_ROWS = 6;
// Browsers limit an element's height, so beyond this one pixel of scrolling passes more than one of rows.
const TALLEST_PIXELS = 8e6;

class List {
  items = [];
  place = 0;
  drawn = new Map();

  /** `cells`, `keyOf` and `addressOf` take an item. */
  constructor({ kind, label, headings, rowHeight, cells, keyOf, addressOf }) {
    Object.assign(this, { rowHeight, cells, keyOf, addressOf });
    this.rows = el("div.rows");
    this.scroller = el(
      "div.scroller",
      { tabindex: 0, role: "listbox", "aria-label": label, onscroll: () => this.draw() },
      this.rows,
    );
    this.empty = el("div.empty");
    this.node = el("div.list", { class: kind }, el("div.row.headings", headings), this.empty, this.scroller);
    new ResizeObserver(() => this.draw()).observe(this.scroller);
    const page = () => Math.floor(this.scroller.clientHeight / rowHeight);
    // Enter would otherwise go to the link or button that was last used.
    const by = (rows) => () => {
      this.scroller.focus();
      this.select(this.place + rows());
    };
    this.keys = {
      j: by(() => 1),
      k: by(() => -1),
      ArrowDown: by(() => 1),
      ArrowUp: by(() => -1),
      PageDown: by(page),
      PageUp: by(() => -page()),
      Home: by(() => -Infinity),
      End: by(() => Infinity),
      Enter: () => this.items.length && go(addressOf(this.items[this.place])),
    };
  }

  /**
   * While the `question` stays the same, the selected row keeps its place on the screen as others arrive above it.
   * `look` is whatever else the cells depend on.
   */
  show(items, whyEmpty, question, look) {
    const [before, fresh] = [this.place, question !== this.question];
    if (fresh || look !== this.look) this.drawn.clear();
    Object.assign(this, { question, look });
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

  /** The selected row, and how far it lies below the top of what is in sight. */
  position() {
    if (!this.items.length) return null;
    const below = this.place * this.rowHeight - this.scroller.scrollTop * this.pace;
    return { key: this.keyOf(this.items[this.place]), below };
  }

  /** Whether the row is there. */
  returnTo({ key, below }) {
    const place = this.placeOf(key);
    if (place < 0) return false;
    this.place = place;
    this.scroller.scrollTop = (place * this.rowHeight - below) / this.pace;
    this.draw();
    return true;
  }

  placeOf(key) {
    return this.items.findIndex((item) => this.keyOf(item) === key);
  }

  /** A row that stays in sight keeps its element, as a click is lost if that is replaced under it. */
  draw() {
    const { scrollTop, clientHeight } = this.scroller;
    const offset = scrollTop * this.pace;
    const first = Math.max(0, Math.floor(offset / this.rowHeight) - SPARE_ROWS);
    const inSight = this.items.slice(first, Math.ceil((offset + clientHeight) / this.rowHeight) + SPARE_ROWS);
    const drawn = new Map(inSight.map((item) => [item, this.drawn.get(item) ?? this.row(item)]));
    const kept = new Set(drawn.values());
    for (const row of [...this.rows.children]) if (!kept.has(row)) row.remove();
    [...kept].forEach((row, n) => {
      const place = first + n;
      if (this.rows.children[n] !== row) this.rows.insertBefore(row, this.rows.children[n] ?? null);
      row.style.top = `${place * this.rowHeight + scrollTop - offset}px`;
      Object.assign(row, {
        id: `row-${place}`,
        href: this.addressOf(inSight[n]),
        ariaSelected: place === this.place,
        ariaPosInSet: place + 1,
        ariaSetSize: this.items.length,
      });
    });
    this.drawn = drawn;
    this.scroller.setAttribute("aria-activedescendant", `row-${this.place}`);
  }

  row(item) {
    const style = { height: `${this.rowHeight}px` };
    const onclick = () => (this.place = this.items.indexOf(item));
    return el("a.row", { role: "option", tabindex: -1, style, onclick }, this.cells(item));
  }
}
