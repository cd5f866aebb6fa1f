// A rollout as the learner saw it: each model call's tokens, darker where they were less likely.

const TOKENS_SHOWN = 1500;
const DARKEST_LOGPROB = -8;

const shadeOf = (logprob) => percent(Math.sqrt(clamp(logprob / DARKEST_LOGPROB, 0, 1)));

/** Tokens that share a character are shown as one, with the sum of their log-probabilities. */
function spansOf(turn) {
  const spans = [];
  let start = 0;
  turn.pieces.forEach((text, place) => {
    if (text === null) return;
    spans.push({ text, start, end: place + 1, logprob: sum(turn.logprobs.slice(start, place + 1)) });
    start = place + 1;
  });
  return spans;
}

function tokenText(turn, advantageAt, teacher) {
  const spans = spansOf(turn);
  const node = el("div.text.tokens", {
    tabindex: 0,
    role: "application",
    "aria-label": "Sampled tokens. The arrow keys read each one's log-probability.",
  });
  const tokenOf = (span, place) =>
    el(
      "span.token",
      { "data-place": place, style: { "--shade": shadeOf(span.logprob) } },
      span.text.replaceAll("\n", "↵\n"),
    );
  const showAll = () => fill(node, spans.map(tokenOf));
  const more =
    spans.length > TOKENS_SHOWN &&
    el("button.more", { type: "button", onclick: showAll }, counted(spans.length - TOKENS_SHOWN, "more token"));
  let current = null;
  const read = (token) => {
    current?.classList.remove("current");
    current = token?.matches(".token") ? token : null;
    if (!current) return hideTip();
    current.classList.add("current");
    const box = current.getBoundingClientRect();
    showTip(box.left, box.bottom - 8, tokenReading(turn, spans[current.dataset.place], advantageAt, teacher));
  };
  node.addEventListener("pointermove", (event) => read(event.target));
  node.addEventListener("focus", () => read(current ?? node.firstElementChild));
  node.addEventListener("blur", () => read(null));
  // Scrolling to a token by keyboard moves the text from under a pointer that lies still.
  node.addEventListener("pointerleave", () => node.matches(":focus-visible") || read(null));
  node.addEventListener("keydown", (event) => {
    const stride = event.shiftKey ? 10 : 1;
    const by = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[event.key];
    if (!by) return;
    event.preventDefault();
    const place = clamp(Number(current?.dataset.place ?? 0) + by, 0, spans.length - 1);
    if (place >= TOKENS_SHOWN && more.isConnected) showAll();
    node.children[place]?.scrollIntoView({ block: "nearest" });
    read(node.children[place]);
  });
  return fill(node, spans.slice(0, TOKENS_SHOWN).map(tokenOf), more);
}

function tokenReading(turn, { text, start, end, logprob }, advantageAt, teacher) {
  const listed = (values, format = String) =>
    values
      .slice(start, end)
      .map((value) => format(value))
      .join(", ");
  const row = (name, value) => el("div.reading", el("span.faint", name), value);
  return [
    el("code", JSON.stringify(text)),
    turn.logprobs.length && row("probability", `${number(100 * Math.exp(logprob))}%`),
    turn.logprobs.length && row("log-probability", listed(turn.logprobs, number)),
    teacher && row("teacher's log-probability", listed(teacher, number)),
    row(end - start > 1 ? "ids" : "id", listed(turn.token_ids)),
    turn.versions.length && row("weight version", distinct(turn.versions.slice(start, end)).join(", ")),
    isNumber(advantageAt(start)) && row(teacher ? "reward's advantage" : "advantage", signed(advantageAt(start))),
  ];
}

function rolloutTokens(rollout) {
  let sampled = 0;
  return rollout.turns.map((turn, place) => {
    const offset = sampled;
    sampled += turn.token_ids.length;
    const advantageAt = (n) => (Array.isArray(rollout.advantage) ? rollout.advantage[offset + n] : rollout.advantage);
    const facts = [
      `Model call ${place + 1}`,
      counted(turn.token_ids.length, "token"),
      `mean log-probability ${number(mean(turn.logprobs))}`,
      words(turn.finish_reason),
    ];
    const prompt = () => prose("div.text.given", turn.added_text);
    return [
      turn.dropped &&
        el(
          "p.branch",
          `The history was rewritten: this call keeps ${counted(turn.kept, "token")} and drops ${turn.dropped}.`,
        ),
      folded(
        `given ${rollout.index}.${place}`,
        `${counted(turn.num_added, "prompt token")}, not trained on`,
        prompt,
        place > 0 && !turn.dropped,
      ),
      el("div.turn", facts.join(" · ")),
      tokenText(turn, advantageAt, rollout.teacher_logprobs?.slice(offset, sampled)),
    ];
  });
}

function tokenLegend() {
  const sample = (chance) => el("span.token", { style: { "--shade": shadeOf(Math.log(chance)) } }, `${100 * chance}%`);
  return el("span.legend.faint", "Probability", el("span.tokens", [1, 0.5, 0.1, 0.01, 0.001].map(sample)));
}
