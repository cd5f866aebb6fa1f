// Elements are built here alone, and a string only ever becomes a text node.

const byId = (id) => document.getElementById(id);
const el = (spec, ...children) => element("http://www.w3.org/1999/xhtml", spec, children);
const svg = (spec, ...children) => element("http://www.w3.org/2000/svg", spec, children);

/** `spec` is a tag with its classes, as in "td.number". A first child that is a plain object holds attributes. */
function element(namespace, spec, children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElementNS(namespace, tag);
  node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((entry) => node.style.setProperty(...entry));
    else if (name === "class") node.classList.add(value);
    else node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const filledWith = new WeakMap();

const TAB_STOPS = ':is(a, button, input, summary, [tabindex]):not([tabindex="-1"])';

/** Fills the node only when the key has changed. The keyboard then keeps its place. */
function refill(node, key, children) {
  const text = JSON.stringify(key);
  if (filledWith.get(node) === text) return;
  const all = (selector) => [...node.querySelectorAll(selector)];
  const focused = node.querySelector(":focus-visible");
  const place = all(TAB_STOPS).indexOf(focused);
  fill(node, children());
  filledWith.set(node, text);
  (focused?.isConnected ? focused : all(TAB_STOPS)[place])?.focus({ preventScroll: true });
}

function table(spec, headings, rows) {
  return el("div.scrolls", el(spec, el("thead", el("tr", headings)), el("tbody", rows)));
}

/** With a key held, a link opens in another tab or window. */
const isPlainClick = (event) => !(event.metaKey || event.ctrlKey || event.shiftKey || event.altKey);

function showTip(x, y, ...content) {
  const tip = fill(byId("tip"), content);
  tip.hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  tip.style.left = `${Math.max(4, x + width + 24 > innerWidth ? x - width - 14 : x + 14)}px`;
  tip.style.top = `${Math.max(4, Math.min(y + 14, innerHeight - height - 8))}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}
