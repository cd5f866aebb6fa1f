// What is shown lives in the address. The browser's storage holds the theme, and the choices that a new address starts with.
//
// Each entry of the history has an `id`, and a `trail` of the entries in other views whose links led to it.

const NAME_SEPARATOR = "//";
const TRAIL_LENGTH = 20;

const route = {};
let readAddress = null;
let entriesMade = 0;

const namesIn = (text) => (text ? text.split(NAME_SEPARATOR) : []);
const routeIn = (address) => Object.fromEntries(new URLSearchParams(address.slice(1)));
const newEntry = (trail) => ({ id: `${performance.timeOrigin} ${entriesMade++}`, trail });

function readRoute() {
  if (!history.state) history.replaceState(newEntry([]), "");
  readAddress = location.hash;
  for (const name of Object.keys(route)) delete route[name];
  Object.assign(route, { view: "curves" }, routeIn(location.hash));
}

function addressOf(values) {
  const given = Object.entries({ run: null, runs: null, view: null, ...values }).filter(
    ([, value]) => value !== null && value !== undefined && value !== "",
  );
  return `#${new URLSearchParams(given)}`;
}

/** The present address with some changes. */
const here = (changes) => addressOf({ ...route, ...changes });

/** The address of another view, with the same runs. */
const there = (view, values = {}) => addressOf({ view, run: route.run, runs: route.runs, ...values });

function push(address, entry) {
  history.pushState(entry, "", address);
  dispatchEvent(new Event("routed"));
}

/** Esc leads back from there, if it is another view. */
function go(address) {
  const { id, trail } = history.state;
  const isOtherView = routeIn(address).view !== route.view;
  push(address, newEntry(isOtherView ? [...trail, { id, route: { ...route } }].slice(-TRAIL_LENGTH) : trail));
}

/** As a tab does, which leaves no way back but the browser's. */
const jump = (address) => push(address, newEntry([]));

const cameFrom = () => history.state.trail.at(-1);

/** With the runs that are ticked now. It adds an entry, as the browser's own Back would let the next key overtake it. */
function goBack() {
  const from = cameFrom();
  const entry = { ...newEntry(history.state.trail.slice(0, -1)), returnsTo: from.id };
  push(addressOf({ ...from.route, runs: route.runs }), entry);
}

/** Changes the address and draws nothing. */
function rewrite(changes) {
  const address = here(changes);
  if (address !== location.hash) history.replaceState(history.state, "", address);
  readRoute();
}

/** Leaves no entry in the history, as a filter changes with every key. */
function amend(changes) {
  rewrite(changes);
  dispatchEvent(new Event("routed"));
}

const preferences = storedPreferences();

function storedPreferences() {
  try {
    return { ...JSON.parse(localStorage.getItem("ramet")) };
  } catch {
    return {};
  }
}

function prefer(changes) {
  Object.assign(preferences, changes);
  try {
    localStorage.setItem("ramet", JSON.stringify(preferences));
  } catch {
    // A browser may deny storage, above all to a file. The choice then lasts as long as the page.
  }
  dispatchEvent(new Event("routed"));
}

/** For this address, and for those that do not say. */
function adopt(name, value) {
  rewrite({ [name]: value });
  prefer({ [name]: value });
}

/** The address's value if it is one of those allowed, or else the preferred one, or else the first. */
const oneOf = (name, allowed) => [route[name], preferences[name], allowed[0]].find((value) => allowed.includes(value));
