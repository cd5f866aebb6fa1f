// The view that lists a run's groups, and the filter that the view of one group steps through.

const OUTCOMES = ["trained", "no_signal", "failed", "stale", "skipped", "unused"];
const GROUP_FILTERS = ["q", "split", "env", "set", "outcome", "flag", "steps", "least", "most", "source", "row"];
const CELLS_SHOWN = 16;
const ROUNDING = 1e-9;

const FLAG_TEXTS = {
  mixed: "Rewards differ",
  unscored: "Has unscored rollouts",
  truncated: "Has truncated rollouts",
  max_turns: "Ran out of turns",
  tool_errors: "Has tool errors",
  masked: "Has masked rollouts",
  shaped: "Changed by shaping",
  branched: "Has branches",
};

const ORDERS = new Map([
  ["", ["Newest first", (group) => -group.step]],
  ["oldest", ["Oldest first", (group) => group.step]],
  ["lowest", ["Lowest reward", (group) => unscoredLowest(group.mean)]],
  ["highest", ["Highest reward", (group) => -unscoredLowest(group.mean)]],
  ["spread", ["Widest spread", (group) => (group.scored.length ? group.low - group.high : 0)]],
  ["longest", ["Most tokens", (group) => -group.tokens]],
]);

async function pullGroups(run) {
  const steps = rangeOf(route.steps);
  const search = route.q && run.searchFor(route.q);
  // Looking for new files between the slices of a search would slow it down.
  if (search && !search.whole && run.groups.whole) return search.pull();
  const more = await run.groups.pull(steps?.[1] >= 0 ? Math.min(steps[1], Number.MAX_SAFE_INTEGER) : null);
  return (search && (await search.pull())) || more;
}

function groupFilter(run) {
  const steps = rangeOf(route.steps);
  const [least, most] = [route.least, route.most].map(numberIn);
  const exact = ["split", "env", "set", "outcome", "source"].filter((name) => route[name]);
  const search = route.q && run.searchFor(route.q);
  return (group) =>
    inRange(group.step, steps) &&
    exact.every((name) => group[name] === route[name]) &&
    (!route.row || group.row_index === Number(route.row)) &&
    (!route.flag || (route.flag === "mixed" ? group.high > group.low : group.flags.includes(route.flag))) &&
    (least === null || (group.mean !== null && group.mean >= least - ROUNDING)) &&
    (most === null || (group.mean !== null && group.mean <= most + ROUNDING)) &&
    (!search || search.excerptOf(group) !== null);
}

let selection = {};

/** The groups that the address asks for, in order. They are worked out again only when they can have changed. */
function selectedGroups(run) {
  const question = JSON.stringify([run.name, route.order, GROUP_FILTERS.map((name) => route[name])]);
  const version = `${run.groups.version} ${route.q && run.searchFor(route.q).version}`;
  if (selection.question !== question || selection.version !== version) {
    const [, rank] = ORDERS.get(route.order) ?? ORDERS.get("");
    const groups = [...run.groups.byKey.values()].filter(groupFilter(run));
    selection = { question, version, groups: groups.sort((a, b) => rank(a) - rank(b) || b.step - a.step) };
  }
  return selection;
}

/** What the run's groups hold at all, for the filters' choices and the colours' range. */
function facetsOf({ groups }) {
  if (groups.facets?.version === groups.version) return groups.facets;
  const all = [...groups.byKey.values()];
  const values = (name) =>
    distinct(all.map((group) => group[name]))
      .filter(Boolean)
      .sort();
  const named = Object.fromEntries(["split", "env", "set", "outcome"].map((name) => [name, values(name)]));
  const flags = Object.keys(FLAG_TEXTS).filter(
    (flag) => flag === "mixed" || all.some((group) => group.flags.includes(flag)),
  );
  const rewards = [extent(all.map((group) => group.low))[0], extent(all.map((group) => group.high))[1]];
  return (groups.facets = { version: groups.version, rewards, flags, ...named });
}

function rewardCell(reward, [low, high]) {
  if (!isNumber(reward)) return el("i.cell.unscored", { title: "not scored" });
  const level = high > low ? (reward - low) / (high - low) : 0.5;
  return el("i.cell", { title: number(reward), style: { "--level": percent(level) } });
}

/** In order of reward. Of a large group, evenly spaced ones stand for the rest. */
function rewardStrip(rewards, range) {
  const sorted = rewards.toSorted((a, b) => unscoredLowest(b) - unscoredLowest(a));
  const count = Math.min(sorted.length, CELLS_SHOWN);
  const shown = Array.from(
    { length: count },
    (_, n) => sorted[Math.round((n * (sorted.length - 1)) / Math.max(1, count - 1))],
  );
  return el(
    "span.strip",
    shown.map((reward) => rewardCell(reward, range)),
  );
}

function groupCells(group) {
  const run = currentRun();
  const hasRewards = group.flags.includes("unscored") || group.rewards.some(isNumber);
  const excerpt = route.q && run.searchFor(route.q).excerptOf(group);
  return [
    el("span.two", el("b", `${group.step}`), el("span.faint", group.split)),
    el(
      "span.two.optional",
      { title: `${group.env}\n${group.group_id}` },
      el("span", group.env),
      el("span.faint", group.group_id),
    ),
    el(
      "span.two",
      el("span", group.prompt),
      excerpt ? el("span.faint", marked(excerpt, route.q)) : el("span.faint.reply", group.answer),
    ),
    el("span.optional", hasRewards && rewardStrip(group.rewards, facetsOf(run).rewards)),
    el("span.number", number(group.mean)),
    el("span.number.optional", number(group.tokens)),
    el("span.badges.optional", [group.outcome, ...group.flags].filter(Boolean).map(badge)),
  ];
}

/** The group that `j` and `k` have led to in the view of one group, for the list to select. */
let turnedTo = null;

class GroupsView {
  static title = "Groups";
  static choices = () => ({ order: ORDERS.has(route.order) ? route.order : null });

  constructor() {
    const facet = (name, label) =>
      choiceControl(name, label, () => choicesOf(facetsOf(currentRun())[name], name === "outcome" ? words : String));
    this.toolbar = toolbar(
      searchControl("q", "Search messages, tool calls and errors"),
      stepsControl("steps"),
      facet("split", "Both splits"),
      facet("env", "All environments"),
      facet("set", "All sets"),
      facet("outcome", "All outcomes"),
      choiceControl("flag", "Any group", () => facetsOf(currentRun()).flags.map((flag) => [flag, FLAG_TEXTS[flag]])),
      numberControl("least", "Reward ≥"),
      numberControl("most", "Reward ≤"),
      choiceControl("order", "Newest first", () => [...ORDERS].slice(1).map(([name, [text]]) => [name, text])),
      chipControl(
        ["source", "row"],
        () => (route.row || route.source) && `Row ${route.row ?? "any"} of ${route.source ?? "any source"}`,
      ),
    );
    this.list = new List({
      kind: "groups",
      label: "Groups",
      headings: [
        el("span", "Step"),
        el("span.optional", "Environment"),
        el("span", "Prompt and best answer"),
        el("span.optional", "Raw rewards"),
        el("span.number", "Mean"),
        el("span.number.optional", "Tokens"),
        el("span.optional", "Outcome"),
      ],
      rowHeight: 50,
      cells: groupCells,
      keyOf: (group) => group.key,
      addressOf: (group) => here({ view: "group", file: group.file, id: group.group_id }),
    });
    this.tally = el("p.tally");
    [this.wanted, turnedTo] = [turnedTo, null];
    this.node = el("div.page.filling", this.toolbar.node, this.tally, this.list.node);
    this.keys = {
      ...this.list.keys,
      "[": () => this.step(-1),
      "]": () => this.step(1),
      Escape: () => go(there("groups")),
    };
  }

  pull = pullGroups;

  place = () => this.list.position();

  returnTo(position) {
    const isThere = !position || this.list.returnTo(position);
    this.selectWanted();
    return isThere || this.isWhole;
  }

  selectWanted() {
    const place = this.list.placeOf(this.wanted);
    if (place >= 0) this.list.select(place);
  }

  update() {
    const run = currentRun();
    this.toolbar.sync();
    const [before, now] = [this.shown, selectedGroups(run)];
    if (before === now && this.ticked === route.runs) return;
    const isWhole = run.groups.whole && (!route.q || run.searchFor(route.q).whole);
    Object.assign(this, { shown: now, ticked: route.runs, isWhole });
    this.list.show(now.groups, isWhole && whyNoGroups(run), now.question, `${facetsOf(run).rewards}`);
    if (!before) this.selectWanted();
    else if (before.question !== now.question) this.wanted = null;
    const scored = sum(now.groups.map((group) => group.scored.length));
    const isFiltered = GROUP_FILTERS.some((name) => route[name]);
    this.tally.setAttribute("aria-busy", !isWhole);
    fill(
      this.tally,
      el("b", counted(now.groups.length, "group")),
      el("span", counted(sum(now.groups.map((group) => group.rewards.length)), "rollout")),
      scored && el("span", `mean reward ${number(sum(now.groups.map((group) => sum(group.scored))) / scored)}`),
      !isWhole &&
        el(
          "span",
          run.groups.unread
            ? `reading ${counted(run.groups.unread, "more file")}…`
            : route.q
              ? "searching…"
              : "reading…",
        ),
      isFiltered && el("a", { href: there("groups") }, `Show all ${run.groups.byKey.size.toLocaleString("en")}`),
    );
  }

  step(by) {
    const files = [...currentRun().groups.files.values()].filter((file) => !route.split || file.split === route.split);
    const steps = distinct(files.map((file) => file.step)).sort((a, b) => by * (a - b));
    const end = rangeOf(route.steps)?.[by > 0 ? 1 : 0];
    const from = end >= 0 ? end : -by * Infinity;
    amend({ steps: steps.find((step) => by * (step - from) > 0) ?? route.steps });
  }
}

function whyNoGroups(run) {
  const steps = rangeOf(route.steps);
  if (steps?.some(Number.isNaN)) return "No group matches.";
  const isAsked = (each) => inRange(each.step, steps) && (!route.split || each.split === route.split);
  if ([...run.groups.files.values()].some(isAsked))
    return run.groups.byKey.size ? "No group matches." : "No rollout has been saved yet.";
  if (!run.metrics.lines.some(isAsked)) return steps ? "The run has no such step." : "No rollout has been saved yet.";
  return [
    "These rollouts are no longer in the run folder. The oldest are deleted beyond max_saved_rollouts_gib, but ",
    el("a", { href: there("ledger", { steps: route.steps }) }, "the ledger"),
    " keeps every training prompt.",
  ];
}
