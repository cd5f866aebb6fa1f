// The geometry of a chart: scales, ticks, smoothing and paths.

const MARGIN = { right: 14, top: 8, bottom: 22 };
const DIGIT_PIXELS = 6.2;
const DOTS_UP_TO = 40;
const ZERO_PIXELS = 18;

function scale([low, high], [start, end]) {
  const to = (value) => start + ((value - low) / (high - low)) * (end - start);
  to.back = (position) => low + ((position - start) / (end - start)) * (high - low);
  return to;
}

function ticks([low, high], count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

/** Differences as small as rounding are shown as none. */
function padded([low, high], share) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  const room = high - low > size * 1e-9 ? (high - low) * share : size * 0.1 || 1;
  return [low - room, high + room];
}

function tickText(value, [low, high]) {
  const digits = clamp(Math.ceil(Math.log10(Math.abs(value) / (high - low) || 1)) + 2, 3, 10);
  if (Math.abs(value) >= 1e6) return `${number(value / 1e6, digits)}M`;
  return Math.abs(value) >= 1e4 ? `${number(value / 1e3, digits)}k` : number(value, digits);
}

/** An exponential moving average, without its pull towards zero at the start. */
function smoothed(points, weight) {
  let [total, spread, mass] = [0, 0, 0];
  return points.map((point) => {
    [total, spread, mass] = [total * weight + point.y, spread * weight + point.deviation, mass * weight + 1];
    return { ...point, y: total / mass, deviation: spread / mass };
  });
}

/** One standard deviation below and above a mean over seeds. On a log scale it reaches a tenth of the mean at most. */
function edgesOf({ y, deviation }, isLog) {
  if (!isNumber(deviation)) return [];
  return [isLog ? Math.max(y - deviation, y / 10) : y - deviation, y + deviation];
}

function bandOf(points, x, y, isLog) {
  const edge = (side) => points.map((point) => `${x(point.x).toFixed(1)},${y(edgesOf(point, isLog)[side]).toFixed(1)}`);
  return svg("polygon.spread", { points: [...edge(0), ...edge(1).reverse()].join(" ") });
}

/** Of the points within one pixel, only the lowest and the highest, so that no spike is lost. */
function pathOf(points, x, y) {
  const columns = Map.groupBy(points, (point) => Math.round(x(point.x)));
  const kept = [...columns.values()].flatMap((column) => {
    if (column.length < 3) return column;
    const ends = extent(column.map((point) => point.y));
    return ends.map((end) => column.find((point) => point.y === end)).sort((a, b) => a.x - b.x);
  });
  return kept.map((point, n) => `${n ? "L" : "M"}${x(point.x).toFixed(1)} ${y(point.y).toFixed(1)}`).join("");
}

/** The vertical scale, and its ticks as [value, text]. A log scale has no place for 0, which gets a line below it. */
function valueAxis(values, height, isLog) {
  const bottom = height - MARGIN.bottom;
  if (!isLog || !values.includes(0)) return axisAbove(bottom, values, isLog);
  const { y, levels } = axisAbove(bottom - ZERO_PIXELS, values.filter(Boolean), true);
  return { y: (value) => (value ? y(value) : bottom - 3), levels: [[0, "0"], ...levels] };
}

function axisAbove(bottom, values, isLog) {
  const [ends, count] = [[bottom, MARGIN.top], (bottom + MARGIN.bottom) / 32];
  const range = padded(extent(isLog ? values.map(Math.log10) : values), 0.08);
  const linear = scale(range, ends);
  const shown = isLog ? range.map((end) => 10 ** end) : range;
  const y = isLog ? (value) => linear(Math.log10(value)) : linear;
  if (!isLog || range[1] - range[0] < 2)
    return { y, levels: ticks(shown, count).map((value) => [value, tickText(value, shown)]) };
  return { y, levels: ticks(range, count, 1).map((power) => [10 ** power, number(10 ** power)]) };
}

function axes({ x, y, xs, levels, left, width, height, byTime }) {
  const [unit, suffix] = !byTime ? [1, ""] : xs[1] > 10800 ? [3600, " h"] : xs[1] > 300 ? [60, " min"] : [1, " s"];
  const along = ticks(
    xs.map((end) => end / unit),
    width / 70,
    byTime ? 0 : 1,
  );
  return [
    levels.map(([value, text]) => [
      svg("line.grid", { x1: left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
      svg("text.y", { x: left - 7, y: y(value) + 4 }, text),
    ]),
    along.map((value) => svg("text.x", { x: x(value * unit), y: height - 5 }, number(value) + suffix)),
  ];
}

/** The stretches of points that are all 0, or none of them. */
function stretchesOf(points) {
  const stretches = [];
  points.forEach((point, n) => {
    if (!n || !point.y !== !points[n - 1].y) stretches.push([]);
    stretches.at(-1).push(point);
  });
  return stretches;
}

/** On a log scale no line leads to 0 or across it, and smoothing stays within a stretch. */
function curve(series, { x, y, isLog }, smoothing) {
  const { points, split } = series;
  const stretches = isLog ? stretchesOf(points) : [points];
  const isSmoothed = split === "train" && smoothing > 0 && points.length > 2;
  const isDotted = points.length === 1 || (split === "validation" && points.length <= DOTS_UP_TO);
  const line = (some) => some.map((stretch) => pathOf(stretch, x, y)).join("");
  const alone = isDotted ? [] : stretches.filter((stretch) => stretch.length === 1);
  const shown = isSmoothed ? stretches.map((each) => smoothed(each, smoothing)) : stretches;
  return svg(
    series.isRest ? "g.rest" : "g",
    { class: split, style: { "--colour": series.colour } },
    isNumber(points[0].deviation) && shown.map((stretch) => bandOf(stretch, x, y, isLog)),
    isSmoothed && svg("path.raw", { d: line(stretches) }),
    svg("path.curve", { d: line(shown) }),
    alone.length && svg("path.alone", { d: alone.map((stretch) => `${pathOf(stretch, x, y)}h0`).join("") }),
    isDotted && points.map((point) => svg("circle.dot", { cx: x(point.x), cy: y(point.y), r: 3.5 })),
  );
}
