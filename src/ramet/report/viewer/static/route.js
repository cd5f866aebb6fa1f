// What is shown lives in the address, and how it is shown in the browser's storage.

const route = {};
let readAddress = null;

function readRoute() {
  readAddress = location.hash;
  for (const name of Object.keys(route)) delete route[name];
  Object.assign(route, { view: "curves" }, Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
}

function addressOf(values) {
  const given = Object.entries(values).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return `#${new URLSearchParams(given)}`;
}

/** The present address with some changes. */
const here = (changes) => addressOf({ ...route, ...changes });

/** The address of another view, with the same runs. */
const there = (view, values = {}) => addressOf({ view, run: route.run, runs: route.runs, ...values });

function go(address) {
  history.pushState(null, "", address);
  dispatchEvent(new Event("routed"));
}

/** Leaves no entry in the history, as a filter changes with every key. */
function amend(changes) {
  history.replaceState(null, "", here(changes));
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
