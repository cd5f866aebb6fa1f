// The frame around the views, the keys, and the loop that keeps the page up to date.

const POLL_MS = 2000;
const RECENT_S = 600;
const VIEWS = new Map(
  Object.entries({ curves: CurvesView, groups: GroupsView, group: GroupView, ledger: LedgerView, config: ConfigView }),
);
const TABS = ["curves", "groups", "ledger", "config"];

let view = null;
let failure = null;
let wake = () => {};
const lastRoutes = new Map();

function render() {
  document.documentElement.style.colorScheme = preferences.theme ?? "";
  const run = currentRun();
  showStatus(run);
  if (!run) {
    view = null;
    refill(byId("runs"), null, () => []);
    return fill(byId("view"), []);
  }
  const View = VIEWS.get(route.view) ?? CurvesView;
  if (!(view instanceof View)) {
    view = new View();
    hideTip();
    fill(byId("view"), view.node);
    scrollTo(0, 0);
  }
  lastRoutes.set(route.view, { ...route });
  document.title = `${run.name} · Ramet`;
  showTabs();
  showRuns(run);
  try {
    view.update();
  } catch (error) {
    // The loop must outlive it, or the page would look live and stand still.
    failure = error.message;
    showStatus(run);
  }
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
      warnings && el("span.badge", { "data-kind": "warning", title: counted(warnings, "warning") }, `${warnings}`),
    );
  };
  const state = [...runs.values()].map((run) => [
    run.name,
    run.slot,
    run.overview.findings.map((finding) => finding.severity),
  ]);
  refill(byId("runs"), [current.name, state], () => [...runs.values()].map(chip));
}

function compare(run, isOn) {
  const names = [...comparedRuns().filter((each) => each !== run), ...(isOn ? [run] : [])].map((each) => each.name);
  if (!names.length) names.push(nextRun().name);
  amend({ runs: names.join(NAME_SEPARATOR), run: names.includes(currentRun().name) ? route.run : names[0] });
}

function nextRun() {
  const all = [...runs.values()];
  return all[(all.indexOf(currentRun()) + 1) % all.length];
}

const choose = (run) => go(here({ run: run.name }));

function showStatus(run) {
  const age = Math.max(0, Date.now() / 1000 - extent(comparedRuns().map((each) => each.listing.changed))[1]);
  const [kind, text] = snapshot
    ? ["still", "Exported"]
    : failure
      ? ["lost", "Out of date"]
      : age < RECENT_S
        ? ["live", `Written ${duration(age)} ago`]
        : ["still", "Watching"];
  Object.assign(byId("status"), { className: kind, textContent: text });
  const damaged = run ? run.metrics.damaged + run.ledger.damaged + run.groups.damaged : 0;
  const notices = [
    failure && `The page is no longer up to date (${failure}). It keeps trying.`,
    !failure && !run && "There are no runs in these folders now.",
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
  ...Object.fromEntries(TABS.map((name, place) => [place + 1, () => go(tabAddress(name))])),
  "/": () => document.querySelector("input[type=search]")?.select(),
  "?": () => byId("help").showModal(),
  d: switchTheme,
  r: () => choose(nextRun()),
};

function onKey(event) {
  // A key can overtake the news that a link was followed.
  if (location.hash !== readAddress) onRoute();
  const { key, target } = event;
  // Some keyboards need AltGr or Option for the brackets.
  const isChord = event.metaKey || ((event.ctrlKey || event.altKey) && key !== "[" && key !== "]");
  if (event.defaultPrevented || event.isComposing || isChord || byId("help").open || !view) return;
  if (target.matches("select, input:not([type=checkbox])")) {
    if (key !== "Escape" && (key !== "Enter" || target.matches("select"))) return;
    event.preventDefault();
    return target.blur();
  }
  const action = view.keys[key] ?? KEYS[key];
  if (!action || (key === "Enter" && target.matches("a, button, summary"))) return;
  event.preventDefault();
  action();
}

async function pullAll() {
  await pullRuns();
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
  readRoute();
  render();
  wake();
}

for (const type of ["hashchange", "routed"]) addEventListener(type, onRoute);
addEventListener("keydown", onKey);
document.addEventListener("visibilitychange", () => wake());
byId("theme").addEventListener("click", switchTheme);
byId("keys").addEventListener("click", KEYS["?"]);
readRoute();
follow();
