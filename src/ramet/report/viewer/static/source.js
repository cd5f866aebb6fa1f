// Answers come from the server, or from the snapshot in an exported file.

class Refusal extends Error {}

const snapshot = await unpacked(byId("snapshot").textContent);
const token = new URLSearchParams(location.search).get("token");
const ask = snapshot ? askSnapshot : askServer;

async function unpacked(base64) {
  if (!base64) return null;
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = binary.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function askServer(topic, query = {}) {
  const response = await fetch(`api/${topic}?${new URLSearchParams(query)}`, {
    headers: { Authorization: `Bearer ${token}` },
  });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(answer.error.message);
  return answer;
}

async function askSnapshot(topic, query = {}) {
  if (topic === "runs") return snapshot.runs.map((run) => run.listing);
  const run = snapshot.runs.find((each) => each.listing.name === query.run);
  if (topic === "search") return { hits: query.after ? [] : hitsIn(run.details, query.phrase), after: 1 };
  if (topic === "groups" && query.after) return { ...run.groups, groups: [] };
  if (topic !== "group") return query.start ? { ...run[topic], start: query.start, rows: [] } : run[topic];
  const isAsked = (file, id) => file === query.file && id === query.id;
  const found = run.details.find(([file, id]) => isAsked(file, id));
  if (found) return found[2];
  throw new Refusal(
    run.groups.groups.some((group) => isAsked(group.file, group.group_id))
      ? "This group's rollouts were left out of this file for size. The run folder has them."
      : `The run folder had no rollouts of ${query.id} when this file was written.`,
  );
}

function hitsIn(details, phrase) {
  const find = finderOf(phrase);
  return details.flatMap(([file, id, { rollouts }]) => {
    const text = rollouts.flatMap(textsOf).find((each) => find(each) !== null);
    return text === undefined ? [] : [[file, id, find(text)]];
  });
}

function textsOf(rollout) {
  const messages = [...rollout.messages, ...rollout.turns.map((turn) => turn.message)];
  return [...messages.flatMap(textsIn), rollout.error, rollout.group_id];
}
