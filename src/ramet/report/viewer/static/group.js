// The view of one group: its prompt, its credit, and its rollouts side by side.

function factsTable(facts) {
  const rows = flattened(facts).map(([name, value]) => el("tr", el("th", name), el("td", prose("div.text", value))));
  return el("table.facts", el("tbody", rows));
}

/** Rollouts that say and score the same share a card. */
function twinsAmong(rollouts) {
  const keyOf = (rollout) =>
    JSON.stringify([
      rollout.turns.map((turn) => [turn.token_ids, turn.versions, turn.message.content]),
      rollout.messages.map((message) => [
        message.content,
        message.reasoning_content,
        message.tool_calls?.map((call) => call.function),
      ]),
      [rollout.reward, advantageOf(rollout)?.toFixed(6), rollout.error, rollout.masked, rollout.end_reason],
      rollout.role,
      factsOf(rollout),
    ]);
  return [...Map.groupBy(rollouts, keyOf).values()];
}

/** What the tables of credit and verdicts do not show already. */
function factsOf(rollout) {
  const { verdicts, ...details } = rollout.details ?? {};
  const isOfJudge = (list) => Array.isArray(list) && list.every((verdict) => isNumber(verdict?.response_i));
  const isJudged = typeof verdicts === "object" && Object.values(verdicts ?? {}).every(isOfJudge);
  const { metrics, components, shaping, turn_advantages: own, fault } = rollout;
  const facts = {
    metrics,
    details: isJudged ? details : rollout.details,
    shaped_components: isBlank(shaping) ? null : components,
    turn_advantages: own,
    fault,
  };
  return Object.entries(facts).filter(([, value]) => !isBlank(value));
}

function rolloutCard(twins, start, asTokens, digits) {
  const [rollout] = twins;
  const facts = factsOf(rollout);
  const advantage = advantageOf(rollout);
  return el(
    "article.rollout",
    { "data-index": rollout.index, class: signClass(advantage) },
    el(
      "header",
      el("b", twins.map(({ index }) => `#${index}`).join(" ")),
      el("span", el("span.faint", "reward "), number(rollout.reward, digits)),
      advantage !== null &&
        el("span", el("span.faint", "advantage "), el("b", { class: signClass(advantage) }, signed(advantage))),
      el("span.badges", badgesOf(rollout)),
    ),
    rollout.error && prose("p.error", `Not scored: ${rollout.error}`),
    asTokens ? rolloutTokens(rollout) : rolloutText(rollout, start),
    facts.length &&
      folded(`facts ${rollout.index}`, facts.map(([name]) => words(name)).join(", "), () =>
        factsTable(Object.fromEntries(facts)),
      ),
  );
}

function promptCard({ rollouts, row }, start) {
  const [{ messages, opponent, group_metrics: figures }] = rollouts;
  const lastAsked = Math.max(
    0,
    messages.slice(0, start).findLastIndex((message) => message.role === "user"),
  );
  const earlier = messages.slice(0, lastAsked);
  const brief = Object.entries(row ?? {}).filter(
    ([name, value]) => name !== "prompt" && typeof value !== "object" && String(value).length <= 200,
  );
  return el(
    "section.prompt",
    earlier.length &&
      folded(
        "earlier",
        counted(earlier.length, "earlier message"),
        () => conversation(earlier, "earlier"),
        holdsSearched(earlier.flatMap(textsIn)) || JSON.stringify(earlier).length < 500,
      ),
    conversation(messages.slice(lastAsked, start), "prompt"),
    typeof opponent === "string" && messageBlock({ role: "opponent", content: opponent }, []),
    brief.length &&
      el(
        "p.fields",
        brief.map(([name, value]) => el("span", el("span.faint", `${name} `), String(value))),
      ),
    row ? folded("row", "The whole row", () => factsTable(row)) : el("p.faint", "The line that held the row is lost."),
    !isBlank(figures) && folded("metrics", "The group's metrics", () => factsTable(figures)),
  );
}

function whyNoTokenText({ rollouts, tokenizer_problem: problem }) {
  if (!hasTokens(rollouts))
    return "These rollouts hold no token ids, as an endpoint gives none, so their text is shown.";
  return problem && `The run's tokenizer.json ${problem}, so tokens are shown as their ids.`;
}

const hasTokens = (rollouts) => rollouts.some((rollout) => rollout.turns.some((turn) => turn.token_ids.length));

const pickedIndices = () => new Set(namesIn(route.pick).map(Number));

class GroupView {
  static choices = () => ({ show: oneOf("show", ["text", "tokens"]), by: oneOf("by", ["reward", "index"]) });
  keys = {
    j: () => this.turn(1),
    k: () => this.turn(-1),
    t: () => this.showSwitch.flip(),
    o: () => this.orderSwitch.flip(),
    p: () => this.detail && go(this.samePrompt()),
    Escape: () => this.toList(),
  };

  constructor() {
    [this.heading, this.pager, this.upper, this.cards] = [
      el("div.heading"),
      el("span.pager"),
      el("div.upper"),
      el("div.rollouts"),
    ];
    const note = el("span.note");
    const syncNote = () =>
      fill(
        note,
        route.show === "tokens" &&
          this.detail && [
            hasTokens(this.detail.rollouts) && tokenLegend(),
            el("span.faint", whyNoTokenText(this.detail)),
          ],
      );
    this.showSwitch = switchControl("show", { text: "Text", tokens: "Tokens" }, "t");
    this.orderSwitch = switchControl("by", { reward: "By reward", index: "By index" }, "o");
    this.toolbar = toolbar(this.showSwitch, this.orderSwitch, { node: note, sync: syncNote });
    turnedTo = null;
    this.node = el(
      "div.page.stack",
      el("div.toolbar", this.heading, this.pager),
      this.upper,
      this.toolbar.node,
      this.cards,
    );
  }

  pull = pullGroups;

  returnTo = () => this.identity === `${route.run}/${this.key}`;

  listAddress = () =>
    there("groups", Object.fromEntries([...GROUP_FILTERS, "order"].map((name) => [name, route[name]])));

  toList() {
    turnedTo = this.key;
    if (cameFrom()?.route.view === "groups" && cameFrom().route.run === route.run) goBack();
    else jump(this.listAddress());
  }

  samePrompt() {
    const [{ source, row_index: row, split }] = this.detail.rollouts;
    return there("groups", { source, row, split, order: "oldest" });
  }

  update() {
    const run = currentRun();
    this.key = groupKey(route.file, route.id);
    this.load(run, run.groups.byKey.get(this.key));
    this.showPager(selectedGroups(run).groups);
    this.toolbar.sync();
    this.toolbar.node.hidden = !this.detail;
    if (!this.detail) return this.showProblem();
    const { rollouts } = this.detail;
    const ordered =
      route.by === "index"
        ? rollouts
        : rollouts.toSorted((a, b) => unscoredLowest(b.reward) - unscoredLowest(a.reward));
    const key = [this.loaded, route.by, route.q];
    refill(this.heading, [key, route.runs], () => this.headline(rollouts[0]));
    refill(this.upper, key, () => [promptCard(this.detail, this.start), this.credit(ordered)]);
    const picked = pickedIndices();
    for (const tick of this.upper.querySelectorAll(".credit input")) tick.checked = picked.has(Number(tick.value));
    const ticked = ordered.filter(({ index }) => picked.has(index));
    const shown = ticked.length ? ticked : ordered;
    const asTokens = route.show === "tokens" && hasTokens(rollouts);
    this.cards.classList.toggle(
      "roomy",
      rollouts.some((rollout) => rollout.turns.length > 1 || numSampled(rollout) > 150),
    );
    refill(this.cards, [key, asTokens, route.pick], () =>
      twinsAmong(shown).map((twins) => rolloutCard(twins, this.start, asTokens, rewardDigits(rollouts))),
    );
  }

  /** Again whenever the list says that the group has changed, as it does when a resumed run writes its step anew. */
  async load(run, listed) {
    const identity = `${run.name}/${this.key}`;
    const asked = `${identity} ${listed?.generation} ${listed?.rewards.length}`;
    if (asked === this.asked) return;
    this.asked = asked;
    const answer = await ask("group", { run: run.name, file: route.file, id: route.id }).catch((error) => error);
    if (asked !== this.asked || !this.node.isConnected) return;
    const [detail, problem] = answer instanceof Error ? [null, answer.message] : [answer, null];
    if (detail && identity === this.identity && JSON.stringify(detail) === JSON.stringify(this.detail)) return;
    Object.assign(this, { detail, problem, identity, loaded: asked, start: detail && sharedOpening(detail.rollouts) });
    hideTip();
    render();
    // Without an answer, the next update asks again.
    if (!detail && !(answer instanceof Refusal)) this.asked = null;
  }

  showProblem() {
    refill(this.heading, this.loaded ?? null, () => el("h1", route.id));
    refill(this.upper, this.loaded ?? null, () => this.problem && el("p.empty", this.problem));
    refill(this.cards, null, () => []);
  }

  headline({ group_id: id, split, step, env, source, row_index: row, epoch, outcome }) {
    return [
      el("h1", id),
      outcome && badge(outcome),
      el("a", { href: there("groups", { split, steps: step }) }, `${split}, step ${step}`),
      el("span.faint", env),
      el("a", { href: this.samePrompt(), title: "This prompt at every step (p)" }, `row ${row} of ${source}`),
      epoch && el("span.faint", `epoch ${epoch}`),
    ];
  }

  credit(ordered) {
    const pick = (index, isOn) => {
      const picked = pickedIndices();
      picked[isOn ? "add" : "delete"](index);
      amend({ pick: [...picked].join(NAME_SEPARATOR) });
    };
    const note = creditNote(this.detail);
    const verdicts = [...verdictsByJudge(ordered)].map(([judge, own]) => verdictTable(judge, own, ordered));
    return el("section.stack", creditTable(ordered, pick), note && el("p.faint", note), verdicts);
  }

  showPager(groups) {
    this.groups = groups;
    const place = groups.findIndex((group) => group.key === this.key);
    const onclick = (event) => {
      if (!isPlainClick(event)) return;
      event.preventDefault();
      this.toList();
    };
    const button = (text, name, key, by, isAtEnd) => {
      const labels = { title: `${name} (${key})`, "aria-label": `${name} group` };
      return el("button", { type: "button", ...labels, disabled: isAtEnd && "", onclick: () => this.turn(by) }, text);
    };
    refill(this.pager, [place, groups.length, route], () => [
      el(
        "a",
        { href: this.listAddress(), onclick },
        place < 0 ? "All groups" : `${(place + 1).toLocaleString("en")} of ${counted(groups.length, "group")}`,
      ),
      button("‹", "Previous", "k", -1, place < 1),
      button("›", "Next", "j", 1, place === groups.length - 1),
    ]);
  }

  turn(by) {
    const next = this.groups[this.groups.findIndex((group) => group.key === this.key) + by];
    if (!next) return;
    turnedTo = next.key;
    amend({ file: next.file, id: next.group_id, pick: null });
  }
}
