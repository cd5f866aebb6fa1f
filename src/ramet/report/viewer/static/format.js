// Numbers and names as short text.

const isNumber = Number.isFinite;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const distinct = (values) => [...new Set(values)];
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const unscoredLowest = (reward) => reward ?? -Number.MAX_VALUE;
const words = (name) => String(name).replaceAll("_", " ");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const stepsText = (range) => `${range[0] === range[1] ? "step" : "steps"} ${rangeText(range)}`;
const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));

/** A part of a whole, which is never rounded to none or to all. */
function shareText(share) {
  if (share > 0 && share < 0.005) return "<1%";
  return share >= 0.995 && share < 1 ? ">99%" : percent(share);
}

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return [low, high];
}

const isBlank = (value) =>
  value === null || value === undefined || (typeof value === "object" && !Object.keys(value).length);

/** A nested value as pairs of a dotted key and text. */
function flattened(value, key = "") {
  const isLeaf =
    isBlank(value) ||
    typeof value !== "object" ||
    (Array.isArray(value) && value.every((item) => typeof item !== "object"));
  if (isLeaf) return key ? [[key, typeof value === "string" ? value : JSON.stringify(value)]] : [];
  return Object.entries(value).flatMap(([name, inner]) => flattened(inner, key ? `${key}.${name}` : name));
}

function number(value, digits = 3) {
  if (!isNumber(value)) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return Number(value.toPrecision(digits)).toExponential().replace(/^-/, "−");
  const text = size >= 10 ** digits ? Math.round(size).toLocaleString("en") : String(Number(size.toPrecision(digits)));
  return (value < 0 ? "−" : "") + text;
}

const signed = (value, digits) => (value > 0 ? "+" : "") + number(value, digits);

function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600, 2)} h` : `${number(seconds / 86400, 2)} days`;
}

const signClass = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "faint");
const badge = (name) => el("span.badge", { "data-kind": name }, words(name));
const swatch = (colour, kind) => el("i.swatch", { class: kind, style: { color: colour } });

/** Drops the commas that the page itself puts between thousands. */
const ungrouped = (text) =>
  text.replace(/(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?![\d,])/g, (all) => all.replaceAll(",", ""));

/** A number as it is typed or as the page prints it. Null for no text, and NaN for one that cannot be read. */
function numberIn(text) {
  if (!text?.trim()) return null;
  const plain = ungrouped(text.trim()).replace(/[−–]/g, "-").replace(",", ".");
  return /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(plain) ? Number(plain) : NaN;
}

/** "7", "3-9" or "3..9" as its two ends, either of which may be left open. What cannot be read holds no step. */
function rangeOf(text) {
  if (!text?.trim()) return null;
  const found = /^(\d*)\s*(?:([-−–—:…]|\.{2,3}|to)\s*(\d*))?$/.exec(ungrouped(text.trim()));
  if (!found || !(found[1] || found[3])) return [NaN, NaN];
  const [, first, dash, last] = found;
  return extent([Number(first), Number(dash ? last || Infinity : first)]);
}

const rangeText = ([first, last]) => (first === last ? `${first}` : `${first}-${last}`);
const inRange = (value, range) => !range || (value >= range[0] && value <= range[1]);
