// Numbers and names as short text.

const isNumber = Number.isFinite;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const distinct = (values) => [...new Set(values)];
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const words = (name) => String(name).replaceAll("_", " ");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return [low, high];
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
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

/** "7" or "3-9" as its two ends, either of which may be left open. */
function rangeOf(text) {
  const found = /^\s*(\d*)\s*(?:([-–])\s*(\d*))?\s*$/.exec(text ?? "");
  if (!found || !(found[1] || found[3])) return null;
  return [Number(found[1]), found[2] ? Number(found[3] || Infinity) : Number(found[1])];
}

const rangeText = ([first, last]) => (first === last ? `${first}` : `${first}-${last}`);
const inRange = (value, range) => !range || (value >= range[0] && value <= range[1]);
