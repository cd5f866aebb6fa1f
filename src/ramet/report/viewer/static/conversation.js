// A rollout's messages, with each tool call beside its result.

const CHARACTERS_SHOWN = 3000;
const INVALID_CALL = "invalid_tool_call";

/** Long text is cut until it is asked for, unless that would hide what was searched for. */
function prose(spec, value) {
  const text = asText(value);
  if (text.length <= CHARACTERS_SHOWN || holdsSearched([text])) return el(spec, marked(text, route.q));
  const more = el(
    "button.more",
    { type: "button", onclick: () => fill(node, text) },
    `${counted(text.length - CHARACTERS_SHOWN, "more character")}`,
  );
  const node = el(spec, text.slice(0, CHARACTERS_SHOWN * 0.6), more, text.slice(-CHARACTERS_SHOWN * 0.4));
  return node;
}

/** A call that could not be run is saved under another name, with its `error`, and its `text` or `name` and `arguments`. */
function faultOf(call) {
  if (call.function?.name !== INVALID_CALL) return null;
  const fault = argumentsOf(call);
  return typeof fault.error === "string" ? fault : null;
}

/** As an agent is given the message, and hands it back: with a malformed call, it is all text. */
function saidIn(message) {
  const calls = (message.tool_calls ?? []).map((call) => faultOf(call) ?? call.function ?? {});
  const isText = calls.some((call) => call.name === undefined);
  const content = calls.find((call) => call.text !== undefined)?.text ?? message.content;
  return JSON.stringify([message.role, asText(content ?? "").trim(), isText ? [] : calls.map((call) => call.name)]);
}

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

/** `name` tells its sections from those of other conversations on the page. */
function conversation(messages, name) {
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
    return messageBlock(message, calls, `${name}.${place}`);
  });
}

function messageBlock(message, calls, name) {
  const { role, content, reasoning_content: reasoning } = message;
  return el(
    "div.message",
    { "data-role": asText(role) },
    el("div.role", asText(role)),
    el(
      "div.said",
      reasoning &&
        folded(`reasoning ${name}`, "Reasoning", () => prose("div.text", reasoning), true, "details.reasoning"),
      content ? prose("div.text", content) : !calls.length && el("div.faint", "(empty)"),
      calls,
    ),
  );
}

function callBlock(call) {
  const fault = faultOf(call);
  const { name, arguments: given, text } = fault ?? call.function ?? {};
  return el(
    "div.call",
    fault && [badge("malformed"), " "],
    name && el("b", marked(asText(name), route.q)),
    prose("div.text", text ?? given),
    fault && prose("div.text.bad", fault.error),
  );
}

function toolCall(call, result) {
  return el(
    "div.tool",
    callBlock(call),
    el("div.result", el("b.faint", "Result"), result ? prose("div.text", result.content) : el("div.faint", "(none)")),
  );
}

function rolloutText(rollout, start) {
  const places = placesOfTurns(rollout);
  const lost = rollout.turns.map((turn, place) => ({ turn, place })).filter(({ place }) => places[place] < 0);
  const block = ({ turn, place }) => [
    el("div.turn", `Model call ${place + 1}`),
    conversation([turn.message], `${rollout.index} call ${place}`),
  ];
  return [
    conversation(rollout.messages.slice(start), rollout.index),
    lost.length &&
      folded(
        `lost ${rollout.index}`,
        `${counted(lost.length, "model call")} that the final conversation does not hold`,
        () => lost.map(block),
        true,
        "details.branch",
      ),
  ];
}
