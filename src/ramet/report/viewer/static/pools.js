// Runs that differ only in their seed, taken together. The server says which these are.

const poolOf = (run) => (route.seeds !== "each" && run.listing.pool) || run.name;
const hasSeeds = (compared) => compared.some((a) => a.listing.pool && compared.some((b) => isSibling(a, b)));
const isSibling = (a, b) => a !== b && a.listing.pool === b.listing.pool;
const isPooled = (compared) => route.seeds !== "each" && hasSeeds(compared);

/** Unless some have several seeds, each run is a pool under its own name. */
function poolsOf(compared) {
  const isLabelled = isPooled(compared);
  return [...Map.groupBy(compared, poolOf).values()].map((seeds) => ({
    seeds,
    colour: seeds[0].colour,
    name: (isLabelled && seeds[0].listing.label) || seeds.map((run) => run.name).join(", "),
  }));
}

/** The mean as `y`, and the sample's standard deviation. */
function spreadOf(values) {
  const y = mean(values);
  return { y, deviation: Math.sqrt(sum(values.map((value) => (value - y) ** 2)) / (values.length - 1)) };
}

const spreadText = ({ y, deviation }, digits) =>
  number(y, digits) + (isNumber(deviation) ? ` ± ${number(deviation, 2)}` : "");

/** The mean at the steps that all the seeds' series have, and then what each has beyond those. */
function pooledSeries(pool, series) {
  const own = series.filter((each) => each.points.length);
  if (pool.seeds.length === 1 || !own.length) return own;
  const steps = Map.groupBy(
    own.flatMap((each) => each.points),
    (point) => point.step,
  );
  const points = [...steps]
    .filter(([, all]) => all.length === own.length)
    .map(([step, all]) => ({ step, x: mean(all.map(({ x }) => x)), ...spreadOf(all.map(({ y }) => y)) }));
  const last = points.at(-1)?.step ?? -1;
  const rest = own
    .filter((each) => each.points.at(-1).step > last)
    .map((each) => ({ ...each, isRest: true, points: each.points.filter((point) => point.step >= last) }));
  const shown = own.find((each) => each.run === currentRun()) ?? own[0];
  const count = own.length < pool.seeds.length ? `${own.length} of ${pool.seeds.length}` : own.length;
  return [{ ...shown, label: `${pool.name}, ${shown.split}, n = ${count}`, count, points }, ...rest];
}

/** Each pool's main figures, at the last step that all its seeds have. */
function poolTable(compared, prefix) {
  const columns = headlinesOf(compared, prefix);
  const cell = (pool, [, split, name]) => {
    const series = seriesOf(pool.seeds, prefix + name).find((each) => each.split === split && !each.isRest);
    const point = series?.points.at(-1);
    const basis = point && el("small.faint", `step ${point.step}, n = ${series.count ?? 1}`);
    return el("td.number", point ? spreadText(point) : "–", basis);
  };
  const row = (pool) => {
    const names = pool.seeds.map((run) => run.name).join(", ");
    const { repeats } = pool.seeds[0].listing;
    const remark = repeats ? `repeats the seed of ${repeats}, and is in no mean` : names !== pool.name && names;
    return el(
      "tr",
      el("th", swatch(pool.colour), pool.name, el("small.faint", remark)),
      el("td.number", `${pool.seeds.length}`),
      columns.map((column) => cell(pool, column)),
    );
  };
  const headings = ["Seeds", ...columns.map(([title]) => title)].map((title) => el("th.number", title));
  return table("table.compared.pools", [el("th", "Mean ± standard deviation"), headings], poolsOf(compared).map(row));
}
