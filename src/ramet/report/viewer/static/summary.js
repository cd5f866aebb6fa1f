// What stands above the curves: the runs' main figures, the diagnosis, and an evaluation's tables.

const FINDINGS_SHOWN = 4;
const ENDLESS_STEPS = 1e6;

/** As [title, split, metric]. SFT and distillation have no reward. */
const HEADLINES = [
  ["Training reward", "train", "reward"],
  ["Validation reward", "validation", "reward"],
  ["Training loss", "train", "sft_loss"],
  ["Validation loss", "validation", "sft_loss"],
  ["KL to the teacher", "train", "teacher_kl"],
];

const STATE_TEXTS = {
  running: "Running",
  ended: "Ended",
  failed: "Ended with an error",
  unknown: "Not known to have ended",
};

function stateOf(run) {
  const { state } = run.listing;
  return snapshot && state === "running" ? "Was running" : STATE_TEXTS[state];
}

/** A metric's mean over the first `span` lines and the last, with the steps that each is of. */
function changeOf(lines, name, span, hasSteps = true) {
  if (!lines.length) return "–";
  const ends = lines.length > 1 ? [lines.slice(0, span), lines.slice(-span)] : [lines];
  const means = ends.map((some) => number(mean(some.map((line) => line[name]))));
  const steps = ends.map((some) => stepsText([some[0].step, some.at(-1).step]));
  return [
    ends.length > 1 && el("span.faint", `${means[0]} → `),
    means.at(-1),
    hasSteps && el("small.faint", steps.join(" → ")),
  ];
}

/** Those that any of the runs has. */
const headlinesOf = (compared, prefix) =>
  HEADLINES.filter(([, split, name]) =>
    compared.some((run) => run.linesOf(split).some((line) => isNumber(line[prefix + name]))),
  );

function figuresOf(run, prefix, headlines) {
  const train = run.linesOf("train");
  const column = (lines, name) => lines.map((line) => line[prefix + name]).filter(isNumber);
  const prompts = sum(OUTCOMES.map((outcome) => sum(column(train, `prompts/${outcome}`))));
  const { max_num_steps: planned, val_at_start: startsValidating } = run.overview.config.grpo ?? {};
  const headline = ([title, split, metric]) => {
    const name = prefix + metric;
    const lines = run.linesOf(split).filter((line) => isNumber(line[name]));
    if (split === "validation")
      return [
        title,
        changeOf(lines, name, 1, Boolean(!run.isEvaluation || startsValidating)),
        "The first and the latest",
      ];
    const span = clamp(Math.floor(lines.length / 4), 1, 20);
    return [title, changeOf(lines, name, span), `The means of the first and the last ${counted(span, "step")}`];
  };
  return [
    [
      "Steps",
      train.length
        ? [number(train.at(-1).step), planned < ENDLESS_STEPS && planned && el("span.faint", ` of ${number(planned)}`)]
        : "–",
    ],
    ...headlines.map(headline),
    [
      "Prompts trained on",
      prompts
        ? [shareText(sum(column(train, "prompts/trained")) / prompts), el("span.faint", ` of ${number(prompts)}`)]
        : "–",
    ],
    ["Rollouts", number(sum(column(run.metrics.lines, "num_rollouts")))],
    ["Time", duration(sum(run.metrics.lines.map((line) => line.seconds ?? 0)))],
    ["State", stateOf(run)],
  ];
}

function figures(compared, prefix) {
  const all = compared.map((run) => figuresOf(run, prefix, headlinesOf(compared, prefix)));
  if (all.length === 1) {
    const known = all[0].filter(([, value]) => value !== "–");
    return el(
      "dl.figures",
      known.map(([name, value, title]) => el("div", { title }, el("dt", name), el("dd", value))),
    );
  }
  const row = (run, place) =>
    el(
      "tr",
      el("th", swatch(run.colour), run.name, el("small.faint", run.listing.label)),
      all[place].map(([, value, title]) => el("td.number", { title }, value)),
    );
  return table("table.compared", [el("th", "Run"), all[0].map(([name]) => el("th.number", name))], compared.map(row));
}

function diagnosis(compared) {
  const findings = compared.flatMap((run) => run.overview.findings.map((finding) => ({ ...finding, run })));
  const listed = (severity, spec) => {
    const own = findings.filter((finding) => finding.severity === severity);
    const cards = (some) =>
      el(
        spec,
        some.map((finding) => findingCard(finding, compared.length > 1)),
      );
    const rest = own.slice(FINDINGS_SHOWN);
    return (
      own.length && [
        cards(own.slice(0, FINDINGS_SHOWN)),
        rest.length && folded(`${severity}s`, counted(rest.length, `more ${severity}`), () => cards(rest)),
      ]
    );
  };
  const isDiagnosed = compared.some((run) => run.linesOf("train").length && !run.problem);
  const warnings = listed("warning", "div.warnings");
  return [
    warnings,
    listed("note", "div.notes"),
    isDiagnosed && !findings.length && el("p.faint", "The diagnosis has no finding."),
  ];
}

function findingCard({ run, severity, title, evidence, advice, env, metric, steps }, isAmongOthers) {
  const range = rangeText(steps);
  const split = run.linesOf("train").some((line) => isNumber(line[metric])) ? "train" : "validation";
  const place = el("span.faint", isAmongOthers && [swatch(run.colour), run.name, env && ": "], env);
  return el(
    "article.finding",
    el("h3", badge(severity), title, (isAmongOthers || env) && place),
    el("p", withCode(evidence)),
    advice && el("p.faint", withCode(advice)),
    el(
      "footer",
      el("a", { href: here({ metric, band: range, zoom: null }), title: metric }, "Its curve"),
      el(
        "a",
        { href: there("groups", { run: run.name, steps: range, env, split }) },
        `${steps[0] === steps[1] ? "Step" : "Steps"} ${range}`,
      ),
    ),
  );
}

const SETTING = /\b([a-z]{2,}(?:[._][a-z]\w*)+)/;
const withCode = (text) => text.split(SETTING).map((part, place) => (place % 2 ? el("code", part) : part));

function comparisonTable(run) {
  const headings = ["Prompts", "Baseline", "Reward", "Difference", "95% interval", "Better", "Worse"];
  const row = ([label, each]) => {
    const interval = isNumber(each.low) ? `${signed(each.low)} to ${signed(each.high)}` : "–";
    const cells = [
      number(each.num_prompts),
      number(each.baseline_reward),
      number(each.reward),
      signed(each.difference),
      interval,
      number(each.better),
      number(each.worse),
    ];
    return el(
      "tr",
      el("th", label),
      cells.map((text) => el("td.number", text)),
    );
  };
  const rows = Object.entries(run.overview.comparison).map(row);
  return table(
    "table",
    [el("th", `${run.name} beside its baseline`), headings.map((text) => el("th.number", text))],
    rows,
  );
}

/** One point makes no curve. */
function scoreTable(compared, names) {
  const pools = poolsOf(compared);
  const cell = ({ seeds }, name) => {
    const values = seeds.map((run) => run.linesOf("validation").at(-1)?.[name]).filter(isNumber);
    const href = there("groups", { run: seeds[0].name, ...filterOf(seeds[0], name) });
    const count = values.length < seeds.length && el("span.faint", ` n = ${values.length}`);
    return el("td.number", values.length ? [el("a", { href }, spreadText(spreadOf(values), 4)), count] : "–");
  };
  const rows = names.map((name) =>
    el(
      "tr",
      el("th", name),
      pools.map((pool) => cell(pool, name)),
    ),
  );
  return table(
    "table.scores",
    [el("th", "Metric"), pools.map((pool) => el("th.number", swatch(pool.colour), pool.name))],
    rows,
  );
}
