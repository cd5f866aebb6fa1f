// How a group's rollouts came by their credit: the judges' verdicts, and the path from raw reward to advantage.

const advantageOf = ({ advantage }) => (Array.isArray(advantage) ? mean(advantage) : (advantage ?? null));
const numSampled = (rollout) => sum(rollout.turns.map((turn) => turn.usage?.[1] ?? turn.token_ids.length));
const valueIn = (object, name) => (object && Object.hasOwn(object, name) ? object[name] : null);

function badgesOf(rollout) {
  const names = [
    rollout.role && `role: ${rollout.role}`,
    rollout.end_reason !== "completed" && rollout.end_reason,
    rollout.masked && `masked: ${rollout.masked}`,
    rollout.tool_errors && "tool_errors",
  ];
  return [...names, rollout.turns.some((turn) => turn.dropped) && "branched"].filter(Boolean).map(badge);
}

/** `estimate` is what the estimator gives from the group alone. */
const isAltered = (rollout) => Math.abs(rollout.estimate - (advantageOf(rollout) ?? NaN)) > 1e-4;

/** Enough to tell the rewards apart, which is all that an advantage rests on. */
function rewardDigits(rollouts) {
  const extra = (field) => {
    const [low, high] = extent(rollouts.map((rollout) => rollout[field]).filter(isNumber));
    return high > low ? Math.floor(Math.log10(Math.max(-low, high) / (high - low))) : 0;
  };
  return 3 + clamp(Math.max(extra("raw_reward"), extra("reward")), 0, 5);
}

/** The table's columns as [heading, a rollout's text, class]. A stage that this group did not go through has none. */
function creditColumns(rollouts) {
  const keysOf = (field) => distinct(rollouts.flatMap((rollout) => Object.keys(rollout[field] ?? {})));
  const has = (field) => rollouts.some((rollout) => isNumber(rollout[field]));
  const [stages, digits] = [keysOf("shaping"), rewardDigits(rollouts)];
  return [
    ...keysOf("raw_components").map((name) => [
      name,
      (rollout) => number(valueIn(rollout.raw_components, name), digits),
      "faint",
    ]),
    ["Raw reward", (rollout) => number(rollout.raw_reward, digits), "strong"],
    ...stages.map((name) => [`+ ${name}`, (rollout) => signed(valueIn(rollout.shaping, name), digits)]),
    stages.length && ["= Reward", (rollout) => number(rollout.reward, digits), "strong"],
    has("baseline") && ["− Baseline", (rollout) => number(rollout.baseline, digits)],
    has("deviation") && ["÷ Deviation", (rollout) => number(rollout.deviation || null)],
    rollouts.some(isAltered) && ["= Estimate", (rollout) => signed(rollout.estimate)],
  ].filter(Boolean);
}

function advantageCell(rollout, largest) {
  const value = advantageOf(rollout);
  if (value === null) return el("td.number.faint", rollout.masked ? "masked" : "–");
  const bar = el("span.bar", el("i", { style: { "--share": largest ? value / largest : 0 } }));
  return el(
    "td.number.strong",
    { class: signClass(value) },
    Array.isArray(rollout.advantage) && el("span.faint", "mean "),
    signed(value),
    bar,
  );
}

/** `pick` is told of each rollout that is ticked or unticked. */
function creditTable(rollouts, pick) {
  const columns = creditColumns(rollouts);
  const isTrained = rollouts.some((rollout) => advantageOf(rollout) !== null);
  const [, largest] = extent(rollouts.map((rollout) => Math.abs(advantageOf(rollout))));
  const row = (rollout) => {
    const tick = el("input", {
      type: "checkbox",
      value: rollout.index,
      onchange: () => pick(rollout.index, tick.checked),
    });
    return el(
      "tr",
      el("th", el("label", { title: "Tick rollouts to see them alone" }, tick, `#${rollout.index}`)),
      el("td.answer", badgesOf(rollout), rollout.answer.slice(0, 200)),
      el("td.number.faint", number(numSampled(rollout))),
      columns.map(([, text, kind]) => el("td.number", { class: kind }, text(rollout))),
      isTrained && advantageCell(rollout, largest),
    );
  };
  const headings = [
    el("th", "Rollout"),
    el("th", "Answer"),
    el("th.number", "Tokens"),
    columns.map(([text]) => el("th.number", text)),
  ];
  return table(
    "table.credit",
    [
      headings,
      isTrained &&
        el(
          "th.number",
          rollouts.some(isAltered) || !rollouts.some((each) => isNumber(each.baseline)) ? "→ Advantage" : "= Advantage",
        ),
    ],
    rollouts.map(row),
  );
}

function creditNote({ rollouts, estimator }) {
  if (rollouts.every((rollout) => advantageOf(rollout) === null)) return null;
  if (!estimator)
    return "These advantages do not follow from config.yaml, as when a resume has changed the estimator or the clipping. Their baseline is therefore not shown.";
  if (estimator === "gdpo")
    return "gdpo normalises each component within the group, and their weighted sum over the whole step.";
  if (estimator === "reinforce_plus_plus") return "reinforce_plus_plus normalises over all the tokens of the step.";
  return (
    rollouts.some(isAltered) &&
    "An advantage differs from its estimate where it was clipped, or a turn was given a value of its own."
  );
}

/** Every verdict is saved with both of its rollouts. */
function verdictsByJudge(rollouts) {
  const found = rollouts.flatMap((rollout) =>
    Object.entries(rollout.details?.verdicts ?? {}).flatMap(([judge, verdicts]) =>
      Array.isArray(verdicts)
        ? verdicts.filter((verdict) => verdict?.response_i === rollout.index).map((verdict) => ({ ...verdict, judge }))
        : [],
    ),
  );
  return Map.groupBy(found, ({ judge }) => judge);
}

/** From 1, the answer shown first is far better, to −1. */
function leadOf(verdict) {
  if (isNumber(verdict.score)) return (4 - verdict.score) / 3;
  return (verdict.score_1 - verdict.score_2) / 4 || (3.5 - verdict.ranking) / 25 || 0;
}

function verdictTable(judge, verdicts, rollouts) {
  const byPair = Map.groupBy(verdicts, (verdict) => `${verdict.response_i} ${verdict.response_j}`);
  const judged = rollouts.filter(({ index }) =>
    verdicts.some((verdict) => verdict.response_i === index || verdict.response_j === index),
  );
  const said = ({ score, score_1: first, score_2: second, ranking }) =>
    isNumber(score)
      ? number(score)
      : `${number(first, 2)}:${number(second, 2)}${first === second ? ` (${number(ranking, 2)})` : ""}`;
  const cell = (first, second) => {
    const found = byPair.get(`${first.index} ${second.index}`);
    if (!found) return el("td.faint", first === second ? "" : "·");
    const lead = mean(found.map(leadOf));
    const style = {
      "--tint": lead > 0 ? "var(--good)" : "var(--bad)",
      "--shade": percent(Math.sqrt(Math.abs(lead)) * 0.5),
    };
    return el("td.verdict", { style }, found.map(said).join(", "));
  };
  const rows = judged.map((first) =>
    el(
      "tr",
      el("th", `#${first.index}`),
      judged.map((second) => cell(first, second)),
    ),
  );
  const scale = isNumber(verdicts[0].score)
    ? "1 says that A is far better, and 7 that B is."
    : "The scores of A and B, from 1 to 5. A tie has its ranking, from 1 for A to 6 for B.";
  return el(
    "section.verdicts",
    table("table", [el("th", "A \\ B"), judged.map(({ index }) => el("th", `#${index}`))], rows),
    el(
      "p.faint",
      el("b", `Verdicts of ${judge}. `),
      `The row is A, shown first; it is green where it won. ${scale}`,
      judged.length < rollouts.length && " Equal answers are judged once.",
    ),
  );
}
