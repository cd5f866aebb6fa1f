// A rollout's messages, with each tool call beside its result.

const CHARACTERS_SHOWN = 3000;

/** Long text is cut until it is asked for, unless that would hide what was searched for. */
function prose(spec, value) {
  const text = asText(value);
  const isHit = route.q && text.toLowerCase().includes(route.q.toLowerCase());
  if (text.length <= CHARACTERS_SHOWN || isHit) return el(spec, marked(text, route.q));
  const more = el(
    "button.more",
    { type: "button", onclick: () => fill(node, text) },
    `${counted(text.length - CHARACTERS_SHOWN, "more character")}`,
  );
  const node = el(spec, text.slice(0, CHARACTERS_SHOWN * 0.6), more, text.slice(-CHARACTERS_SHOWN * 0.4));
  return node;
}

const saidIn = (message) =>
  JSON.stringify([
    message.role,
    asText(message.content ?? "").trim(),
    (message.tool_calls ?? []).map((call) => call.function?.name),
  ]);

/** For each turn, the place of its message in the final conversation, or -1 if a rewritten history has lost it. */
function placesOfTurns({ messages, turns }) {
  const said = messages.map(saidIn);
  let end = said.length;
  const places = turns.toReversed().map((turn) => {
    const place = end ? said.lastIndexOf(saidIn(turn.message), end - 1) : -1;
    if (place >= 0) end = place;
    return place;
  });
  return places.reverse();
}

/** How many messages all the rollouts start with, before the model has said anything. */
function sharedOpening(rollouts) {
  const [first] = rollouts;
  const ends = rollouts.map((rollout) => {
    const own = new Set(placesOfTurns(rollout));
    const end = rollout.messages.findIndex(
      (message, place) => own.has(place) || JSON.stringify(message) !== JSON.stringify(first.messages[place]),
    );
    return end < 0 ? rollout.messages.length : end;
  });
  return extent(ends)[0];
}

function conversation(messages) {
  const answered = new Set();
  return messages.map((message, place) => {
    if (answered.has(message)) return null;
    const end = messages.findIndex((later, n) => n > place && later.role === "assistant");
    const results = message.tool_calls
      ? messages.slice(place + 1, end < 0 ? undefined : end).filter((later) => later.role === "tool")
      : [];
    const calls = (message.tool_calls ?? []).map((call) => {
      const result = results.find(
        (each) => !answered.has(each) && (!each.tool_call_id || !call.id || each.tool_call_id === call.id),
      );
      answered.add(result);
      return toolCall(call, result);
    });
    return messageBlock(message, calls);
  });
}

function messageBlock(message, calls) {
  const { role, content, reasoning_content: reasoning } = message;
  return el(
    "div.message",
    { "data-role": asText(role) },
    el("div.role", asText(role)),
    el(
      "div.said",
      reasoning && el("details.reasoning", { open: "" }, el("summary", "Reasoning"), prose("div.text", reasoning)),
      content ? prose("div.text", content) : !calls.length && el("div.faint", "(empty)"),
      calls,
    ),
  );
}

function toolCall(call, result) {
  const { name, arguments: given } = call.function ?? {};
  return el(
    "div.tool",
    el("div.call", el("b", marked(asText(name), route.q)), prose("div.text", given)),
    el("div.result", el("b.faint", "Result"), result ? prose("div.text", result.content) : el("div.faint", "(none)")),
  );
}

function rolloutText(rollout, start) {
  const places = placesOfTurns(rollout);
  const lost = rollout.turns.map((turn, place) => ({ turn, place })).filter(({ place }) => places[place] < 0);
  const block = ({ turn, place }) => [el("div.turn", `Model call ${place + 1}`), conversation([turn.message])];
  return [
    conversation(rollout.messages.slice(start)),
    lost.length &&
      el(
        "details.branch",
        { open: "" },
        el("summary", `${counted(lost.length, "model call")} that the final conversation does not hold`),
        lost.map(block),
      ),
  ];
}
