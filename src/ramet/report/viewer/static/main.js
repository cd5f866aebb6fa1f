// The frame around the views, the keys, and the loop that keeps the page up to date.

const POLL_MS = 2000;
const VIEWS = new Map(
  Object.entries({ curves: CurvesView, groups: GroupsView, group: GroupView, ledger: LedgerView, config: ConfigView }),
);
const TABS = ["curves", "groups", "ledger", "config"];

let view = null;
let failure = null;
let isListed = false;
let wake = () => {};
const lastRoutes = new Map();

/** By the id of the history's entry. */
const places = new Map();
let shownEntry = null;
let awaitedPlace = null;

function render() {
  document.documentElement.style.colorScheme = preferences.theme ?? "";
  // An answer can overtake the news that the address has changed.
  followHistory();
  const View = VIEWS.get(route.view) ?? CurvesView;
  if (isListed) completeAddress(View);
  const run = currentRun();
  document.title = run ? `${run.name} · Ramet` : "Ramet";
  showStatus(run);
  showTabs();
  showRuns(run);
  if (!run) {
    view = null;
    return fill(byId("view"), []);
  }
  if (!(view instanceof View)) {
    view = new View();
    hideTip();
    fill(byId("view"), view.node);
    scrollTo(0, 0);
  }
  lastRoutes.set(route.view, { ...route });
  try {
    view.update();
    syncSections(view.node);
    if (awaitedPlace && returnTo(view, awaitedPlace)) awaitedPlace = null;
  } catch (error) {
    // The loop must outlive it, or the page would look live and stand still.
    failure = error.message;
    showStatus(run);
  }
}

/** The page still shows the entry that was left, so its place can be noted. */
function followHistory() {
  readRoute();
  const { id, returnsTo } = history.state;
  if (id === shownEntry) return;
  if (view) places.set(shownEntry, awaitedPlace ?? placeIn(view));
  shownEntry = id;
  awaitedPlace = places.get(id) ?? places.get(returnsTo) ?? null;
}

/** A view's `choices` are the parts of its address that have a default, as they take effect. */
function completeAddress(View) {
  rewrite({ ...runsInAddress(), view: VIEWS.has(route.view) ? route.view : "curves" });
  if (View.choices) rewrite(View.choices());
}

/** A tab comes back with the filters that it was left with. */
const tabAddress = (name) => addressOf({ ...lastRoutes.get(name), view: name, run: route.run, runs: route.runs });

function showTabs() {
  const current = route.view === "group" ? "groups" : route.view;
  if (!byId("tabs").children.length)
    fill(
      byId("tabs"),
      TABS.map((name, place) => el("a", { title: `Key: ${place + 1}` }, VIEWS.get(name).title)),
    );
  TABS.forEach((name, place) =>
    Object.assign(byId("tabs").children[place], {
      href: tabAddress(name),
      ariaCurrent: name === current ? "page" : null,
    }),
  );
}

function showRuns(current) {
  const compared = comparedRuns();
  const chip = (run) => {
    const tick = el("input", {
      type: "checkbox",
      "aria-label": `Compare ${run.name}`,
      style: { "accent-color": run.colour },
      onchange: () => compare(run, tick.checked),
    });
    tick.checked = compared.includes(run);
    const warnings = run.overview.findings.filter((finding) => finding.severity === "warning").length;
    const name = el(
      "button",
      { type: "button", title: "Show its groups and ledger", onclick: () => choose(run) },
      run.name,
    );
    return el(
      "span.run",
      { "aria-current": run === current && "true" },
      runs.size > 1 && tick,
      name,
      run.listing.state === "running" && !snapshot && el("i.running", { title: "Running" }),
      warnings && el("span.badge", { "data-kind": "warning", title: counted(warnings, "warning") }, `${warnings}`),
    );
  };
  const state = [...runs.values()].map((run) => [
    run.name,
    run.slot,
    run.listing.state,
    run.overview.findings.map((finding) => finding.severity),
  ]);
  refill(byId("runs"), [current?.name, state], () => [...runs.values()].map(chip));
}

function compare(run, isOn) {
  const names = [...comparedRuns().filter((each) => each !== run), ...(isOn ? [run] : [])].map((each) => each.name);
  if (!names.length) names.push(nextRun().name);
  amend({ runs: names.join(NAME_SEPARATOR), run: names.includes(route.run) ? route.run : names[0] });
}

function nextRun() {
  const all = [...runs.values()];
  return all[(all.indexOf(currentRun()) + 1) % all.length];
}

/** It stays ticked afterwards. The names of missing runs are let go. */
function choose(run) {
  const names = distinct([...comparedRuns(), run].map((each) => each.name));
  go(here({ run: run.name, runs: names.join(NAME_SEPARATOR) }));
}

function statusOf(run) {
  if (snapshot) return ["still", run ? `${stateOf(run)} · exported` : "Exported"];
  if (failure) return ["lost", "Out of date"];
  if (!run) return ["still", "Watching"];
  const { state, changed } = run.listing;
  const kind = { running: "live", failed: "lost" }[state] ?? "still";
  const age = duration(Math.max(0, Date.now() / 1000 - changed));
  return [kind, changed ? `${stateOf(run)} · written ${age} ago` : stateOf(run)];
}

function missingNotices() {
  if (!isListed) return [];
  if (!runs.size) return ["There are no runs in these folders now."];
  const advice = (name) => (name === route.run ? "Choose one of those above." : "The others are shown.");
  return missingNames().map((name) => `The address names the run ${name}, which is not here. ${advice(name)}`);
}

function showStatus(run) {
  const [kind, text] = statusOf(run);
  Object.assign(byId("status"), { className: kind, textContent: text });
  const damaged = run ? run.metrics.damaged + run.ledger.damaged + run.groups.damaged : 0;
  const notices = [
    failure && `The page is no longer up to date (${failure}). It keeps trying.`,
    ...missingNotices(),
    snapshot?.held < snapshot?.total &&
      `This file holds ${snapshot.held.toLocaleString("en")} of ${counted(snapshot.total, "rollout")}, as whole groups drawn evenly from the steps. The others were left out for size, and search does not see them.`,
    damaged && `${run.name} has ${counted(damaged, "damaged line")}, which the viewer leaves out.`,
    ...comparedRuns().map((each) => each.problem && `${each.name}: ${each.problem}`),
  ].filter(Boolean);
  refill(byId("notices"), notices, () => notices.map((notice) => el("p", notice)));
}

function switchTheme() {
  const isDark = preferences.theme ? preferences.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  prefer({ theme: isDark ? "light" : "dark" });
}

const KEYS = {
  ...Object.fromEntries(TABS.map((name, place) => [place + 1, () => jump(tabAddress(name))])),
  "/": () => document.querySelector("input[type=search]")?.select(),
  "?": () => byId("help").showModal(),
  d: switchTheme,
  r: () => runs.size && choose(nextRun()),
};

function onKey(event) {
  // A key can overtake the news that a link was followed.
  if (location.hash !== readAddress || history.state?.id !== shownEntry) onRoute();
  const { key, target } = event;
  // Some keyboards need AltGr or Option for the brackets.
  const isChord = event.metaKey || ((event.ctrlKey || event.altKey) && key !== "[" && key !== "]");
  if (event.defaultPrevented || event.isComposing || isChord || byId("help").open) return;
  if (target.matches("select, input:not([type=checkbox])")) {
    if (key !== "Escape" && (key !== "Enter" || target.matches("select"))) return;
    event.preventDefault();
    return target.blur();
  }
  const action = key === "Escape" && cameFrom() ? goBack : (view?.keys[key] ?? KEYS[key]);
  if (!action || (key === "Enter" && target.matches("a, button, summary"))) return;
  event.preventDefault();
  action();
}

/** The page follows its own links, so that it knows where each was followed from. */
function onClick(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || !isPlainClick(event) || event.defaultPrevented) return;
  event.preventDefault();
  if (byId("tabs").contains(link)) return jump(link.hash);
  // Safari does not focus a link that is clicked.
  link.focus({ preventScroll: true });
  go(link.hash);
}

async function pullAll() {
  await pullRuns();
  isListed = true;
  followHistory();
  rewrite(runsInAddress());
  await Promise.all(comparedRuns().map((run) => run.pull()));
}

/** One question at a time, so that answers cannot overtake each other. */
async function follow() {
  for (let polled = -Infinity; ;) {
    const woken = new Promise((resolve) => (wake = resolve));
    let more = false;
    try {
      if (performance.now() - polled >= POLL_MS || comparedRuns().some((run) => run.stamp !== run.listing.stamp)) {
        await pullAll();
        polled = performance.now();
      }
      if (!view) render();
      more = await view?.pull?.(currentRun());
      failure = null;
    } catch (error) {
      failure = error.message;
    }
    render();
    const isWatched = !snapshot && !document.hidden;
    await Promise.race([
      woken,
      new Promise((resolve) => (more || isWatched) && setTimeout(resolve, more ? 0 : POLL_MS)),
    ]);
  }
}

function onRoute() {
  render();
  wake();
}

for (const type of ["popstate", "hashchange", "routed"]) addEventListener(type, onRoute);
addEventListener("keydown", onKey);
addEventListener("click", onClick);
document.addEventListener("visibilitychange", () => wake());
byId("theme").addEventListener("click", switchTheme);
byId("keys").addEventListener("click", KEYS["?"]);
// The browser would scroll before the view is built, and so to the wrong place.
history.scrollRestoration = "manual";
followHistory();
follow();
