// One metric's chart. A point leads to its groups, by a click or by the arrow keys and Enter.

const DRAG_PIXELS = 6;
const LATEST_UP_TO = 3;

class Chart {
  series = [];
  cursor = null;

  constructor(metric) {
    this.metric = metric;
    this.latest = el("span.latest");
    this.remark = el("span.remark.faint");
    this.canvas = svg("svg", { "aria-hidden": "true" });
    this.overlay = svg("g.overlay");
    this.area = el(
      "div.area",
      {
        tabindex: 0,
        role: "application",
        "aria-label": `${metric}. Arrow keys choose a point, and Enter opens its groups.`,
      },
      this.canvas,
    );
    const enlarge = () => go(here({ metric: route.metric === metric ? null : metric, band: null }));
    const title = el(
      "button.title",
      { type: "button", tabindex: -1, title: "Enlarge, or put back (e)", onclick: enlarge },
      metric,
    );
    this.node = el(
      "figure.chart",
      { "data-metric": metric },
      el("figcaption", title, this.remark, this.latest),
      this.area,
    );
    this.listen(enlarge);
    new ResizeObserver(() => this.draw()).observe(this.area);
  }

  listen(enlarge) {
    const on = (type, handler) => this.area.addEventListener(type, (event) => this.frame && handler(event));
    on("pointerdown", (event) => (this.dragFrom = event.button ? null : this.placeOf(event)[0]));
    on("pointermove", (event) => this.hover(event));
    on("pointerup", (event) => this.release(event));
    on("pointerleave", () => this.leave());
    on("blur", () => this.leave());
    on("focus", () => this.area.matches(":focus-visible") && this.move(0, 0));
    on("keydown", (event) => {
      const stride = event.shiftKey ? 10 : 1;
      const moves = {
        ArrowLeft: [-stride, 0],
        ArrowRight: [stride, 0],
        ArrowUp: [0, -1],
        ArrowDown: [0, 1],
        Home: [-Infinity, 0],
        End: [Infinity, 0],
      };
      if (event.key === "Enter") this.open();
      else if (event.key === "e") enlarge();
      else if (event.key in moves) this.move(...moves[event.key]);
      else return;
      event.preventDefault();
    });
  }

  /** `options` has `smoothing`, `byTime`, `isLog`, and a `band` of steps to mark. Negative values keep it linear. */
  show(series, options) {
    const has = (test) => series.some((each) => each.points.some((point) => test(point.y)));
    this.isLog = options.isLog && has((value) => value > 0) && !has((value) => value < 0);
    this.series = series.filter((each) => each.points.length);
    this.options = options;
    const latest = this.series.filter((each) => each.split === this.series[0].split && !each.isRest);
    fill(this.latest, latest.length <= LATEST_UP_TO && latest.map(latestValue));
    this.remark.textContent = options.isLog && has((value) => value < 0) ? "linear: has values below 0" : "";
    this.draw();
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.area;
    const points = this.series.flatMap((each) => each.points);
    this.frame = null;
    if (!width || !points.length) return fill(this.canvas, svg("text.x", { x: "50%", y: "50%" }, "No values"));
    const [first, last] = extent(points.map((point) => point.x));
    const xs = first < last ? [first, last] : [first - 0.9, last + 0.9];
    const values = points.flatMap((point) => [point.y, ...edgesOf(point, this.isLog)]);
    const { y, levels } = valueAxis(values, height, this.isLog);
    const left = 16 + DIGIT_PIXELS * Math.max(3, ...levels.map(([, text]) => text.length));
    const x = scale(xs, [left + 5, width - MARGIN.right - 5]);
    const { band, byTime, smoothing } = this.options;
    this.frame = { x, y, xs, levels, left, width, height, byTime, isLog: this.isLog };
    const banded = band && extent(points.filter((point) => inRange(point.step, band)).map((point) => x(point.x)));
    const curves = this.series.map((each) => curve(each, this.frame, smoothing));
    fill(
      this.canvas,
      band && isNumber(banded[0]) && this.strip("rect.band", banded[0] - 4, banded[1] + 4),
      axes(this.frame),
      curves,
      this.overlay,
    );
    if (this.cursor) this.move(0, 0);
  }

  strip(spec, from, to) {
    const height = this.frame.height - MARGIN.top - MARGIN.bottom;
    return svg(spec, { x: Math.min(from, to), width: Math.abs(to - from), y: MARGIN.top, height });
  }

  placeOf(event) {
    const box = this.area.getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top];
  }

  hover(event) {
    const [left, top] = this.placeOf(event);
    const { x, y } = this.frame;
    const near = this.series.map((series) => nearest(series.points, x.back(left)));
    const distances = near.map((point) => Math.hypot(3 * (x(point.x) - left), y(point.y) - top));
    const chosen = distances.indexOf(extent(distances)[0]);
    this.pointAt(chosen, near[chosen]);
    if (this.isDrag(left)) this.overlay.append(this.strip("rect.brush", this.dragFrom, left));
  }

  isDrag(left) {
    return isNumber(this.dragFrom) && Math.abs(left - this.dragFrom) > DRAG_PIXELS;
  }

  release(event) {
    if (!isNumber(this.dragFrom)) return;
    this.hover(event);
    const [left] = this.placeOf(event);
    if (!this.isDrag(left)) return this.open();
    const { points } = this.series[this.cursor.series];
    const steps = extent([this.dragFrom, left].map((end) => nearest(points, this.frame.x.back(end)).step));
    this.leave();
    if (steps[0] < steps[1]) go(here({ zoom: rangeText(steps) }));
  }

  move(steps, curves) {
    const chosen = ((this.cursor?.series ?? 0) + curves + this.series.length) % this.series.length;
    const { points } = this.series[chosen];
    const place = points.indexOf(nearest(points, this.cursor?.point.x ?? points.at(-1).x));
    this.pointAt(chosen, points[clamp(place + steps, 0, points.length - 1)]);
  }

  pointAt(chosen, point) {
    const { x, y, byTime } = this.frame;
    const { run, count } = this.series[chosen];
    this.cursor = { series: chosen, point };
    const beside = this.series
      .map((series, place) => ({ series, isChosen: place === chosen, at: nearest(series.points, point.x) }))
      .filter(({ at }) => byTime || at.x === point.x);
    const dot = ({ series, at, isChosen }) =>
      svg("circle", { cx: x(at.x), cy: y(at.y), r: isChosen ? 5 : 3, style: { fill: series.colour } });
    fill(this.overlay, this.strip("rect.rule", x(point.x) - 0.5, x(point.x) + 0.5), beside.map(dot));
    const row = ({ series, at, isChosen }) =>
      el(
        "div.reading",
        { class: isChosen && "chosen" },
        swatch(series.colour, series.split),
        el("span", series.label),
        spreadText(at, 5),
      );
    const box = this.area.getBoundingClientRect();
    showTip(
      box.left + x(point.x),
      box.top + y(point.y),
      el("b", `Step ${point.step}`),
      beside.map(row),
      el("div.faint", `Click or Enter for ${count ? `the groups of ${run.name}` : "its groups"}`),
    );
  }

  leave() {
    this.cursor = this.dragFrom = null;
    fill(this.overlay);
    hideTip();
  }

  open() {
    if (!this.cursor) return;
    const { run, split, filter } = this.series[this.cursor.series];
    go(there("groups", { run: run.name, split, steps: this.cursor.point.step, ...filter }));
    this.leave();
  }

  /** The point that the keyboard is on. */
  position() {
    if (!this.cursor || !this.area.matches(":focus-visible")) return null;
    return { label: this.series[this.cursor.series]?.label, point: this.cursor.point };
  }

  returnTo({ label, point }) {
    const series = this.series.findIndex((each) => each.label === label);
    if (series >= 0) this.cursor = { series, point };
  }
}

/** With its step, if the run has gone further. */
function latestValue({ run, colour, points }) {
  const { y, step } = points.at(-1);
  const isEarlier = step < run.metrics.lines.at(-1).step;
  return el("span", { style: { color: colour } }, number(y, 4), isEarlier && el("span.faint", ` at step ${step}`));
}

function nearest(points, x) {
  return points.reduce((best, point) => (Math.abs(point.x - x) < Math.abs(best.x - x) ? point : best));
}
