// The ledger's reasons, counted by kind. Failures that differ only in a row's number, a port or an id are of one kind.

const REASONS_SHOWN = 50;
const LOSSES = ["failed", "skipped"];

const wordsAndGaps = (reason) => reason.split(/(\w+(?:[.-]\w+)*)/);

/** Rewards that are all 0 and all 1 call for opposite cures, so only a loss has its numbers left out. */
function kindOf(line) {
  if (!line.reason || !LOSSES.includes(line.outcome)) return line.reason;
  line.kind ??= wordsAndGaps(line.reason)
    .map((word) => (/\d/.test(word) ? "#" : word))
    .join("");
  return line.kind;
}

/** With an ellipsis for each word in which the reasons differ. */
function commonText(lines) {
  const [first, ...others] = distinct(lines.map((line) => line.reason)).map(wordsAndGaps);
  return first.map((word, n) => (others.every((other) => other[n] === word) ? word : "…")).join("");
}

/** Losses come first, as there are mostly far fewer of them than of prompts without signal. */
function reasonTable(lines) {
  const isLoss = ([line]) => LOSSES.includes(line.outcome);
  const explained = lines.filter((line) => line.reason);
  const kinds = [...Map.groupBy(explained, kindOf).values()];
  if (!kinds.length) return null;
  kinds.sort((a, b) => isLoss(b) - isLoss(a) || b.length - a.length);
  const row = (own) => {
    const text = commonText(own);
    const link = el("a", { href: here({ reason: kindOf(own[0]) }), title: text }, text);
    const outcomes = distinct(own.map((line) => line.outcome));
    return el("tr", el("td.reason", el("div", outcomes.map(badge), link)), el("td.number", number(own.length)));
  };
  const rest = kinds.slice(REASONS_SHOWN);
  return table(
    "table.reasons",
    [el("th", "Commonest reasons, losses first"), el("th.number", "prompts")],
    [
      kinds.slice(0, REASONS_SHOWN).map(row),
      rest.length &&
        el("tr", el("td.faint", counted(rest.length, "other reason")), el("td.number", number(rest.flat().length))),
    ],
  );
}
