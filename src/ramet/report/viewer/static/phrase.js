// Finds and marks a phrase, whatever its case and spacing, by the rules of `search.py`. An ellipsis matches any text.

// Python counts these too as white space.
const SPACES = "[\\s\\x1c-\\x1f\\x85]+";
const EXCERPT = { before: 40, after: 120 };

const onOneLine = (text) => text.replace(new RegExp(SPACES, "g"), " ").trim();

function partsOf(phrase) {
  const parts = phrase.split("…").map(onOneLine).filter(Boolean);
  return parts.length ? parts : [phrase.trim()];
}

/** A function that gives the text around the phrase, or null for a text without it. */
function finderOf(phrase) {
  const parts = partsOf(phrase.toLowerCase());
  return (given) => {
    if (typeof given !== "string") return null;
    const text = onOneLine(given);
    const lower = text.toLowerCase();
    let end = 0;
    for (const part of parts) {
      const place = lower.indexOf(part, end);
      if (place < 0) return null;
      end = place + part.length;
    }
    const start = lower.indexOf(parts[0]);
    return text.slice(Math.max(0, start - EXCERPT.before), start + parts[0].length + EXCERPT.after);
  };
}

/** A test of whether any of some texts has the phrase. Without a phrase, all pass. */
function phraseFilter(phrase) {
  const find = finderOf(phrase ?? "");
  return (texts) => !phrase || texts.some((text) => find(text) !== null);
}

const holdsSearched = (texts) => Boolean(route.q) && phraseFilter(route.q)(texts);

function marked(text, phrase) {
  if (!phrase?.trim()) return text;
  const patterns = partsOf(phrase).map((part) => part.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll(" ", SPACES));
  const pieces = text.split(new RegExp(`(${patterns.join("|")})`, "iu"));
  return pieces.map((piece, place) => (place % 2 ? el("mark", piece) : piece));
}

function argumentsOf(call) {
  try {
    const values = JSON.parse(call.function.arguments);
    return values && typeof values === "object" && !Array.isArray(values) ? values : {};
  } catch {
    return {};
  }
}

function textsIn(message) {
  const calls = (message.tool_calls ?? []).flatMap((call) => [
    ...Object.values(argumentsOf(call)),
    call.function?.name,
    call.function?.arguments,
  ]);
  return [message.reasoning_content, message.content, ...calls];
}
