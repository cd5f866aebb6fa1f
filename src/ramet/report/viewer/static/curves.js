// The view of curves.

// By name alone, so that a chart stays in its section whatever values come.
const MAIN_METRICS = [
  /^reward$/,
  /^sft_loss$/,
  /^teacher_kl$/,
  /^no_signal_rate$/,
  /^gen_tokens_per_sample\/mean$/,
  /^approx_entropy$/,
  /^grad_norm$/,
  /^(token|on_policy)_mult_prob_error$/,
  /^truncation_rate$/,
  /^(reward|metric)\//,
  /^judge\/.*\/(win_rate|position_bias|malformed_rate)$/,
  /^(pass|majority)@(?!1$)/,
  /^seconds$/,
];
const CHARTS_AT_ONCE = 60;
const MOST_SMOOTHING = 0.98;

/** The filter that finds a metric's groups. The longest label wins, as "a" begins "a/b" too. */
function filterOf(run, metric) {
  const kind = metric.split("/")[0];
  const labels = kind === "env" || kind === "set" ? labelsIn(run.names, kind) : [];
  const label = labels.filter((each) => metric.startsWith(`${kind}/${each}/`)).sort((a, b) => b.length - a.length)[0];
  return label === undefined ? {} : { [kind]: label };
}

function seriesOf(compared, metric) {
  const zoom = rangeOf(route.zoom);
  const seriesOfRun = (run, name) => {
    const points = { train: [], validation: [] };
    let seconds = 0;
    for (const line of run.metrics.lines) {
      seconds += line.seconds ?? 0;
      const y = line[metric];
      if (!isNumber(y) || !inRange(line.step, zoom)) continue;
      points[line.split]?.push({ x: route.axis === "time" ? seconds : line.step, y, step: line.step });
    }
    // A validation takes so much longer than a step that it would flatten the curve.
    if (metric === "seconds" && points.train.length) points.validation = [];
    const filter = filterOf(run, metric);
    return Object.keys(points).map((split) => {
      const label = compared.length > 1 ? `${name}, ${split}` : split;
      return { run, split, label, filter, colour: run.colour, points: points[split] };
    });
  };
  return poolsOf(compared).flatMap((pool) => {
    const series = pool.seeds.flatMap((run) => seriesOfRun(run, pool.seeds.length > 1 ? run.name : pool.name));
    return [...Map.groupBy(series, (each) => each.split).values()].flatMap((own) => pooledSeries(pool, own));
  });
}

/** The sections of the page as [title, metrics, whether it starts open]. */
function curveSections(compared, prefix) {
  const all = distinct(compared.flatMap((run) => [...run.names])).sort();
  const isOwn = (name) =>
    prefix ? compared.some((run) => filterOf(run, name).env === route.env) : !/^(env|set)\//.test(name);
  const own = all.filter((name) => name.startsWith(prefix) && isOwn(name));
  if (route.find) {
    const terms = route.find.toLowerCase().split(/\s+/);
    return [
      [
        "Matching metrics",
        (prefix ? own : all).filter((name) => terms.every((term) => name.toLowerCase().includes(term))),
        true,
      ],
    ];
  }
  const main = MAIN_METRICS.flatMap((pattern) => own.filter((name) => pattern.test(name.slice(prefix.length))));
  const rewardsBy = (kind) => {
    const names = distinct(compared.flatMap((run) => labelsIn(run.names, kind))).map(
      (label) => `${kind}/${label}/reward`,
    );
    return names.length > 1 && !prefix ? names.sort() : [];
  };
  const rest = Map.groupBy(
    own.filter((name) => !main.includes(name)),
    (name) => familyOf(name.slice(prefix.length)),
  );
  return [
    ["Reward by environment", rewardsBy("env"), true],
    ["Main metrics", main, true],
    ["Reward by validation set", rewardsBy("set"), true],
    ...[...rest.keys()].sort().map((family) => [family, rest.get(family), false]),
  ].filter(([, names]) => names.length);
}

function familyOf(name) {
  if (/^judge\//.test(name)) return "Judges";
  if (/^timing\/|seconds|memory/.test(name)) return "Time and memory";
  if (/^prompts\/|^end_reason\/|^num_(prompts|rollouts|unscored|masked)|no_signal|truncation/.test(name))
    return "Outcomes";
  if (/reward|^advantages\/|^accuracy|@|^metric\//.test(name)) return "Rewards and advantages";
  if (/_per_sample|prompt_length|total_num_tokens/.test(name)) return "Lengths, turns and tools";
  if (/_error$|importance|is_oob|_age$/.test(name)) return "Sampler against learner";
  return /loss|kl_|grad|^lr$|ratio|clip|entropy|valid_|updates|learner|micro_batches/.test(name)
    ? "Learner"
    : "The rest";
}

function smoothingControl() {
  // Browsers limit how often the address may change.
  let timer = null;
  const commit = () => {
    timer = null;
    if (slider.isConnected) adopt("smoothing", slider.value);
  };
  const slider = el("input", {
    type: "range",
    min: 0,
    max: MOST_SMOOTHING,
    step: 0.02,
    oninput: () => (timer ??= setTimeout(commit, TYPING_MS)),
  });
  const sync = () => timer === null && (slider.value = smoothingWeight());
  return { node: el("label.faint", "Smoothing", slider), sync };
}

const smoothingWeight = () => Number(route.smoothing ?? 0);

/** The default depends on the runs' length, and so waits for their metrics. */
function chosenSmoothing() {
  const given = [route.smoothing, preferences.smoothing].find((weight) => weight >= 0 && weight <= MOST_SMOOTHING);
  const compared = comparedRuns();
  if (given !== undefined || !compared.length || !compared.every((run) => run.stamp)) return given;
  return compared.some((run) => run.linesOf("train").length > 100) ? 0.8 : 0;
}

function nothingYet(compared) {
  const isOver = compared.every((run) => ["ended", "failed"].includes(run.listing.state));
  return el(
    "p.empty",
    isOver
      ? "No step or validation had finished when the run ended; logs/ramet.log may say why."
      : "No step or validation has finished yet.",
    " Any rollouts that are saved are under ",
    el("a", { href: there("groups") }, "Groups"),
    ".",
  );
}

class CurvesView {
  static title = "Curves";
  static choices = () => ({
    axis: route.axis === "time" ? "time" : null,
    scale: route.scale === "log" ? "log" : null,
    smoothing: chosenSmoothing(),
  });
  charts = new Map();
  sections = new Map();
  keys = {
    j: () => this.focusChart(1),
    k: () => this.focusChart(-1),
    Escape: () => amend({ zoom: null, metric: null, band: null, find: null }),
  };

  constructor() {
    const environments = () => choicesOf(distinct(comparedRuns().flatMap((run) => run.environments ?? [])));
    const legend = el("span.legend.faint", el("i.solid"), "train", el("i.dashed"), "validation");
    this.toolbar = toolbar(
      searchControl("find", "Find a metric"),
      stepsControl("zoom"),
      choiceControl("env", "All environments", environments),
      choiceControl("seeds", "Mean over seeds", () => (hasSeeds(comparedRuns()) ? [["each", "Each run"]] : [])),
      choiceControl("axis", "By step", () => [["time", "By time"]]),
      choiceControl("scale", "Linear scale", () => [["log", "Log scale"]]),
      smoothingControl(),
      { node: legend, sync: () => (legend.hidden = this.isScores) },
    );
    [this.top, this.enlarged, this.body] = [el("div.stack"), el("div.enlarged"), el("div")];
    this.node = el("div.page.stack", this.top, this.toolbar.node, this.enlarged, this.body);
  }

  place() {
    const positions = [...this.charts].map(([key, chart]) => [key, chart.position()]);
    return positions.filter(([, position]) => position);
  }

  returnTo(positions) {
    for (const [key, position] of positions) this.charts.get(key)?.returnTo(position);
    return comparedRuns().every((run) => run.stamp);
  }

  update() {
    const compared = comparedRuns();
    const prefix = route.env ? `env/${route.env}/` : "";
    const state = [
      compared.map((run) => [run.name, run.stamp, run.slot, run.listing.pool, run.listing.label]),
      { ...route, open: null, shut: null },
    ];
    const isEmpty = compared.every((run) => !run.metrics.lines.length);
    this.isScores = compared.every((run) => run.isEvaluation);
    this.toolbar.sync();
    this.toolbar.node.hidden = isEmpty;
    this.toolbar.node.classList.toggle("plain", this.isScores);
    refill(this.top, [state, route], () =>
      isEmpty
        ? compared.every((run) => run.stamp) && nothingYet(compared)
        : [
            isPooled(compared)
              ? [
                  poolTable(compared, prefix),
                  folded("runs", counted(compared.length, "run"), () => figures(compared, prefix)),
                ]
              : figures(compared, prefix),
            diagnosis(compared),
            compared.filter((run) => run.overview.comparison).map(comparisonTable),
          ],
    );
    const key = JSON.stringify(state);
    const isDrawn = key === this.drawn;
    this.drawn = key;
    this.showEnlarged(compared);
    if (isDrawn) return;
    const sections = curveSections(compared, prefix);
    const nodes = sections.map((section) => this.section(compared, ...section));
    refill(
      this.body,
      sections.map(([title]) => title),
      () => nodes,
    );
  }

  showEnlarged(compared) {
    const chart = route.metric && this.chart(compared, "enlarged", route.metric, rangeOf(route.band));
    refill(this.enlarged, route, () => [
      chart?.node,
      chart &&
        el("a.close", { href: here({ metric: null, band: null }), "aria-label": "Close the enlarged chart" }, "×"),
    ]);
    if (chart && `${route.metric} ${route.band}` !== this.revealed) chart.node.scrollIntoView({ block: "nearest" });
    this.revealed = `${route.metric} ${route.band}`;
  }

  section(compared, title, names, open) {
    if (!this.sections.has(title)) {
      const show = () => this.sections.get(title).show();
      const details = foldable("details.section", title, [title, el("span.faint")], open, show);
      this.sections.set(title, { details });
    }
    const section = this.sections.get(title);
    const [summary, content] = section.details.children;
    summary.lastChild.textContent = ` ${names.length}`;
    section.show = () => {
      content.className = this.isScores ? "" : "charts";
      if (this.isScores) return refill(content, this.drawn, () => scoreTable(compared, names));
      const charts = names.slice(0, CHARTS_AT_ONCE).map((name) => this.chart(compared, title, name).node);
      const left = names.length - charts.length;
      refill(content, ["charts", names], () => [
        charts,
        left && el("p.empty", `Search to see the other ${left}.`),
        !names.length && el("p.empty", "No metric has such a name."),
      ]);
    };
    if (section.details.open) section.show();
    return section.details;
  }

  chart(compared, section, metric, band = null) {
    const key = `${section}/${metric}`;
    if (!this.charts.has(key)) this.charts.set(key, new Chart(metric));
    const chart = this.charts.get(key);
    if (chart.drawn !== this.drawn)
      chart.show(seriesOf(compared, metric), {
        band,
        smoothing: smoothingWeight(),
        byTime: route.axis === "time",
        isLog: route.scale === "log",
      });
    chart.drawn = this.drawn;
    return chart;
  }

  focusChart(by) {
    const areas = [...this.node.querySelectorAll(".enlarged .area, details[open] .area")];
    const next = areas[clamp(areas.indexOf(document.activeElement) + by, 0, areas.length - 1)];
    next?.scrollIntoView({ block: "nearest" });
    next?.focus();
  }
}
