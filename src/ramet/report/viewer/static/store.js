// What the page knows of each run. A `pull` asks only for what is new, and says whether more is waiting.

const COLOURS = 8;
const COMPARED_AT_FIRST = 6;

const runs = new Map();
const groupKey = (file, id) => `${file}/${id}`;

class Records {
  lines = [];
  damaged = 0;
  version = 0;
  generation = 0;
  whole = false;

  constructor(run, topic) {
    Object.assign(this, { run, topic });
  }

  async pull() {
    const page = await ask(this.topic, { run: this.run, generation: this.generation, start: this.lines.length });
    if (page.generation !== this.generation || page.rows.length) this.version++;
    this.lines.length = page.start;
    for (const row of page.rows) this.lines.push(Object.fromEntries(page.columns.map((name, n) => [name, row[n]])));
    Object.assign(this, { generation: page.generation, damaged: page.damaged, whole: !page.more });
    return page.more;
  }
}

class Groups {
  byKey = new Map();
  files = new Map();
  version = 0;
  after = 0;
  unread = 0;
  damaged = 0;
  whole = false;

  constructor(run) {
    this.run = run;
  }

  async pull(near) {
    const page = await ask("groups", { run: this.run, after: this.after, near: near ?? "" });
    const files = new Map(page.files.map(([name, generation, split, step]) => [name, { generation, split, step }]));
    const isGone = (name) => files.get(name)?.generation !== this.files.get(name).generation;
    const gone = new Set([...this.files.keys()].filter(isGone));
    if (gone.size) for (const [key, group] of this.byKey) if (gone.has(group.file)) this.byKey.delete(key);
    for (const group of page.groups) this.add(group, files.get(group.file));
    if (gone.size || page.groups.length || this.whole === page.more) this.version++;
    Object.assign(this, { files, after: page.after, unread: page.unread, damaged: page.damaged, whole: !page.more });
    return page.more;
  }

  add(group, file) {
    const scored = group.rewards.filter(isNumber);
    const [low, high] = extent(scored);
    const key = groupKey(group.file, group.group_id);
    this.byKey.set(key, Object.assign(group, file, { key, scored, low, high, mean: mean(scored) }));
  }
}

class Search {
  hits = new Map();
  version = 0;
  after = 0;
  whole = false;

  constructor(run, phrase) {
    Object.assign(this, { run, phrase });
  }

  async pull() {
    const page = await ask("search", { run: this.run, phrase: this.phrase, after: this.after });
    for (const [file, id, excerpt, generation] of page.hits) this.hits.set(groupKey(file, id), { excerpt, generation });
    if (page.hits.length || this.whole === Boolean(page.more)) this.version++;
    Object.assign(this, { after: page.after, whole: !page.more });
    return page.more;
  }

  /** A hit in a file that has since been rewritten is none. */
  excerptOf(group) {
    const hit = this.hits.get(group.key);
    return hit && (hit.generation ?? group.generation) === group.generation ? hit.excerpt : null;
  }
}

class Run {
  overview = { config: {}, findings: [], comparison: null };
  names = new Set();
  stamp = null;
  problem = null;
  slot = null;

  constructor(name) {
    this.name = name;
    this.metrics = new Records(name, "metrics");
    this.ledger = new Records(name, "ledger");
    this.groups = new Groups(name);
  }

  get colour() {
    return this.slot === null ? "var(--line)" : `var(--series-${this.slot % COLOURS})`;
  }

  async pull() {
    const { stamp } = this.listing;
    if (stamp === this.stamp) return;
    while (await this.metrics.pull());
    this.names = new Set();
    for (const line of this.metrics.lines) for (const name in line) if (isNumber(line[name])) this.names.add(name);
    this.names.delete("step");
    this.splits = Map.groupBy(this.metrics.lines, (line) => line.split);
    this.environments = labelsIn(this.names, "env");
    this.problem = null;
    try {
      this.overview = await ask("overview", { run: this.name });
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      this.problem = error.message;
    }
    this.stamp = stamp;
  }

  /** A training run that has only validated its starting model has the same files, but will go on to steps. */
  get isEvaluation() {
    const willTrain = this.overview.config.grpo?.val_at_start && this.listing.state === "running";
    return this.metrics.lines.length <= 1 && !this.linesOf("train").length && !willTrain;
  }

  linesOf(split) {
    return this.splits?.get(split) ?? [];
  }

  searchFor(phrase) {
    if (this.search?.phrase !== phrase) this.search = new Search(this.name, phrase);
    return this.search;
  }
}

/** A label may hold slashes itself, so it is told by a metric that each one has. */
function labelsIn(names, kind) {
  const [start, end] = [`${kind}/`, "/num_rollouts"];
  return [...names]
    .filter((name) => name.startsWith(start) && name.endsWith(end))
    .map((name) => name.slice(start.length, -end.length));
}

async function pullRuns() {
  const listings = await ask("runs");
  for (const name of runs.keys()) if (!listings.some((listing) => listing.name === name)) runs.delete(name);
  for (const listing of listings) {
    if (!runs.has(listing.name)) runs.set(listing.name, new Run(listing.name));
    runs.get(listing.name).listing = listing;
  }
}

function newestNames() {
  const all = [...runs.values()];
  const byAge = all.toSorted((a, b) => b.listing.changed - a.listing.changed);
  const newest = distinct(byAge.map(poolOf)).slice(0, COMPARED_AT_FIRST);
  return all.filter((run) => newest.includes(poolOf(run))).map((run) => run.name);
}

/** What an address leaves open is chosen once and written into it, so that it shows the same runs ever after. */
function runsInAddress() {
  const given = namesIn(route.runs);
  if (!given.length && !runs.size) return {};
  const names = given.length ? given : newestNames();
  const run = route.run || names[0];
  return { run, runs: distinct([...names, run]).join(NAME_SEPARATOR) };
}

/** The run whose groups and ledger are shown. No other stands in for one that is missing. */
const currentRun = () => runs.get(route.run);

const missingNames = () => distinct([route.run, ...namesIn(route.runs)]).filter((name) => name && !runs.has(name));

/** A run keeps its colour for as long as it is compared, and shares it with the other seeds of its pool. */
function comparedRuns() {
  const names = new Set(namesIn(route.runs));
  const compared = [...runs.values()].filter((run) => names.has(run.name));
  for (const run of runs.values()) if (!names.has(run.name)) run.slot = null;
  const pools = [...Map.groupBy(compared, poolOf).values()];
  const kept = pools.map((seeds) => seeds.find((run) => run.slot !== null)?.slot);
  const slots = kept.map((slot, place) =>
    kept.indexOf(slot) === place && slot < Math.max(COLOURS, pools.length) ? slot : undefined,
  );
  pools.forEach((seeds, place) => {
    slots[place] ??= [...pools.keys()].find((slot) => !slots.includes(slot));
    for (const run of seeds) run.slot = slots[place];
  });
  return compared;
}
