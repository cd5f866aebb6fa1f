// The view of the ledger: how every prompt that was drawn has ended.

const BARS_AT_MOST = 120;
const LEDGER_FILTERS = ["q", "steps", "env", "outcome", "reason"];

const outcomeColour = (outcome) => (OUTCOMES.includes(outcome) ? `var(--${outcome})` : "var(--line)");

function ledgerFilter() {
  const [steps, hasPhrase] = [rangeOf(route.steps), phraseFilter(route.q)];
  return (line) =>
    inRange(line.step, steps) &&
    ["env", "outcome"].every((name) => !route[name] || line[name] === route[name]) &&
    (!route.reason || kindOf(line) === route.reason) &&
    hasPhrase([line.reason, line.group_id, line.source]);
}

function outcomeBars(lines) {
  const [first, last] = extent(lines.map((line) => line.step));
  const width = Math.ceil((last - first + 1) / BARS_AT_MOST);
  const bins = Map.groupBy(lines, (line) => Math.floor((line.step - first) / width));
  const [, tallest] = extent([...bins.values()].map((bin) => bin.length));
  const bar = (place) => {
    const steps = rangeText([first + place * width, Math.min(last, first + (place + 1) * width - 1)]);
    const counts = Map.groupBy(bins.get(place) ?? [], (line) => line.outcome);
    const present = OUTCOMES.filter((outcome) => counts.has(outcome));
    const title = `Step ${steps}: ${present.map((outcome) => `${counts.get(outcome).length} ${words(outcome)}`).join(", ")}`;
    const part = (outcome) =>
      el("i", {
        style: { background: outcomeColour(outcome), height: `${(100 * counts.get(outcome).length) / tallest}%` },
      });
    return el("a", { href: here({ steps }), title, "aria-label": title, tabindex: -1 }, present.map(part));
  };
  const bars = Array.from({ length: Math.floor((last - first) / width) + 1 }, (_, place) => bar(place));
  return el(
    "figure.outcomes",
    el("div.bars", bars),
    el("figcaption.faint", el("span", `step ${first}`), last > first && el("span", `step ${last}`)),
  );
}

function outcomeTable(lines) {
  const present = OUTCOMES.filter((outcome) => lines.some((line) => line.outcome === outcome));
  const row = (env, own) => {
    const cell = (outcome) => {
      const count = own.filter((line) => line.outcome === outcome).length;
      return el(
        "td.number",
        count
          ? [
              el("a", { href: here({ env, outcome }) }, number(count)),
              el("span.faint", ` (${shareText(count / own.length)})`),
            ]
          : "–",
      );
    };
    return el(
      "tr",
      { class: env === null && "total" },
      el("th", env ?? "Total"),
      present.map(cell),
      el("td.number", number(own.length)),
    );
  };
  const headings = [
    el("th", "Environment"),
    present.map((outcome) => el("th.number", swatch(outcomeColour(outcome)), words(outcome))),
    el("th.number", "drawn"),
  ];
  const rows = [...Map.groupBy(lines, (line) => line.env)].map(([env, own]) => row(env, own));
  return table("table.by-outcome", headings, [rows, rows.length > 1 && row(null, lines)]);
}

function rowOf(line) {
  const text = `${line.row_index} of ${line.source}${line.epoch ? `, epoch ${line.epoch}` : ""}`;
  return el("span.optional.faint", { title: text }, text);
}

class LedgerView {
  static title = "Ledger";

  constructor() {
    const values = (name) => distinct(currentRun().ledger.lines.map((line) => line[name]));
    this.toolbar = toolbar(
      searchControl("q", "Search reasons, groups and sources"),
      stepsControl("steps"),
      choiceControl("env", "All environments", () => choicesOf(values("env"))),
      choiceControl("outcome", "All outcomes", () => choicesOf(values("outcome"), words)),
      chipControl(["reason"], () => route.reason),
    );
    this.list = new List({
      kind: "ledger",
      label: "Ledger",
      headings: [
        el("span", "Step"),
        el("span", "Group"),
        el("span.optional", "Environment"),
        el("span.optional", "Row"),
        el("span", "Outcome"),
        el("span", "Reason"),
      ],
      rowHeight: 32,
      cells: (line) => [
        el("b", `${line.step}`),
        el("span", line.group_id),
        el("span.optional", { title: line.env }, line.env),
        rowOf(line),
        el("span", badge(line.outcome)),
        el("span", { title: line.reason }, marked(line.reason ?? "", route.q)),
      ],
      keyOf: (line) => `${line.step} ${line.group_id}`,
      addressOf: (line) =>
        there("group", {
          file: `train_${String(line.step).padStart(6, "0")}.jsonl`,
          id: line.group_id,
          split: "train",
          steps: line.step,
        }),
    });
    this.totals = el("div.totals");
    this.tally = el("p.tally");
    this.node = el("div.page.filling", this.toolbar.node, this.totals, this.tally, this.list.node);
    this.keys = { ...this.list.keys, Escape: () => go(there("ledger")) };
  }

  pull = (run) => run.ledger.pull();

  place = () => this.list.position();

  returnTo = (position) => !position || this.list.returnTo(position) || currentRun().ledger.whole;

  update() {
    const { ledger, name } = currentRun();
    const key = JSON.stringify([route, ledger.version, ledger.whole]);
    if (key === this.drawn) return;
    this.drawn = key;
    this.toolbar.sync();
    const lines = ledger.lines.filter(ledgerFilter()).reverse();
    const whyEmpty = ledger.lines.length
      ? "No prompt matches."
      : "The ledger is empty. It gains a line for each training prompt when its step ends.";
    const filters = LEDGER_FILTERS.map((filter) => route[filter]);
    this.list.show(lines, ledger.whole && whyEmpty, JSON.stringify([name, filters]));
    refill(this.totals, key, () => lines.length && [outcomeBars(lines), outcomeTable(lines), reasonTable(lines)]);
    refill(this.tally, key, () => [
      el("b", counted(lines.length, "prompt")),
      !ledger.whole && el("span", "reading…"),
      filters.some(Boolean) && el("a", { href: there("ledger") }, `Show all ${number(ledger.lines.length)}`),
    ]);
  }
}
