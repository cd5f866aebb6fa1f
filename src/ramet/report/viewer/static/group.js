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
      factsOf(rollout),
    ]);
  return [...grouped(rollouts, keyOf).values()];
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
    facts.length && folded(facts.map(([name]) => words(name)).join(", "), () => factsTable(Object.fromEntries(facts))),
  );
}

function promptCard({ rollouts, row }, start) {
  const [{ messages, opponent, group_metrics: figures }] = rollouts;
  const lastAsked = Math.max(
    0,
    messages.slice(0, start).findLastIndex((message) => message.role === "user"),
  );
  const earlier = messages.slice(0, lastAsked);
  const isHit = route.q && JSON.stringify(earlier).toLowerCase().includes(route.q.toLowerCase());
  const brief = Object.entries(row ?? {}).filter(
    ([name, value]) => name !== "prompt" && typeof value !== "object" && String(value).length <= 200,
  );
  return el(
    "section.prompt",
    earlier.length &&
      folded(
        counted(earlier.length, "earlier message"),
        () => conversation(earlier),
        Boolean(isHit) || JSON.stringify(earlier).length < 500,
      ),
    conversation(messages.slice(lastAsked, start)),
    typeof opponent === "string" && messageBlock({ role: "opponent", content: opponent }, []),
    brief.length &&
      el(
        "p.fields",
        brief.map(([name, value]) => el("span", el("span.faint", `${name} `), String(value))),
      ),
    folded("The whole row", () => factsTable(row ?? {})),
    !isBlank(figures) && folded("The group's metrics", () => factsTable(figures)),
  );
}

function whyNoTokenText({ rollouts, tokenizer_problem: problem }) {
  if (!hasTokens(rollouts))
    return "These rollouts hold no token ids, as an endpoint gives none, so their text is shown.";
  return problem && `The run's tokenizer.json ${problem}, so tokens are shown as their ids.`;
}

const hasTokens = (rollouts) => rollouts.some((rollout) => rollout.turns.some((turn) => turn.token_ids.length));

class GroupView {
  picked = new Set();
  keys = {
    j: () => this.turn(1),
    k: () => this.turn(-1),
    t: () => prefer({ tokens: !preferences.tokens }),
    o: () => prefer({ byIndex: !preferences.byIndex }),
    p: () => this.detail && go(this.samePrompt()),
    Escape: () => go(this.listAddress()),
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
        preferences.tokens &&
          this.detail && [
            hasTokens(this.detail.rollouts) && tokenLegend(),
            el("span.faint", whyNoTokenText(this.detail)),
          ],
      );
    this.toolbar = toolbar(
      switchControl("tokens", "Text", "Tokens", "t"),
      switchControl("byIndex", "By reward", "By index", "o"),
      { node: note, sync: syncNote },
    );
    this.node = el(
      "div.page.stack",
      el("div.toolbar", this.heading, this.pager),
      this.upper,
      this.toolbar.node,
      this.cards,
    );
  }

  pull = pullGroups;

  listAddress = () => here({ view: "groups", file: null, id: null });

  samePrompt() {
    const [{ source, row_index: row, split }] = this.detail.rollouts;
    return there("groups", { source, row, split, order: "oldest" });
  }

  update() {
    const run = currentRun();
    lastGroupKey = groupKey(route.file, route.id);
    this.load(run, run.groups.byKey.get(lastGroupKey));
    this.showPager(selectedGroups(run).groups);
    this.toolbar.sync();
    this.toolbar.node.hidden = !this.detail;
    if (!this.detail) return this.showProblem();
    const { rollouts } = this.detail;
    const ordered = preferences.byIndex
      ? rollouts
      : rollouts.toSorted((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
    const key = [this.loaded, preferences.byIndex, route.q];
    refill(this.heading, key, () => this.headline(rollouts[0]));
    refill(this.upper, key, () => [promptCard(this.detail, this.start), this.credit(ordered)]);
    const shown = ordered.filter(({ index }) => !this.picked.size || this.picked.has(index));
    const asTokens = Boolean(preferences.tokens) && hasTokens(rollouts);
    this.cards.classList.toggle(
      "roomy",
      rollouts.some((rollout) => rollout.turns.length > 1 || numSampled(rollout) > 150),
    );
    refill(this.cards, [key, asTokens, [...this.picked]], () =>
      twinsAmong(shown).map((twins) => rolloutCard(twins, this.start, asTokens, rewardDigits(rollouts))),
    );
  }

  /** Again whenever the list says that the group has changed, as it does when a resumed run writes its step anew. */
  async load(run, listed) {
    const identity = `${run.name}/${lastGroupKey}`;
    const asked = `${identity} ${listed?.generation} ${listed?.rewards.length}`;
    if (asked === this.asked) return;
    this.asked = asked;
    const answer = await ask("group", { run: run.name, file: route.file, id: route.id }).catch((error) => error);
    if (asked !== this.asked || !this.node.isConnected) return;
    const [detail, problem] = answer instanceof Error ? [null, answer.message] : [answer, null];
    if (detail && identity === this.identity && JSON.stringify(detail) === JSON.stringify(this.detail)) return;
    if (identity !== this.identity) this.picked.clear();
    Object.assign(this, { detail, problem, identity, loaded: asked, start: detail && sharedOpening(detail.rollouts) });
    hideTip();
    this.update();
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
      this.picked[isOn ? "add" : "delete"](index);
      this.update();
    };
    const note = creditNote(this.detail);
    const verdicts = [...verdictsByJudge(ordered)].map(([judge, found]) =>
      verdictTable(
        judge,
        found.map(({ verdict }) => verdict),
        ordered,
      ),
    );
    return el("section.stack", creditTable(ordered, this.picked, pick), note && el("p.faint", note), verdicts);
  }

  showPager(groups) {
    this.groups = groups;
    const place = groups.findIndex((group) => group.key === lastGroupKey);
    refill(this.pager, [place, groups.length, route], () => [
      el(
        "a",
        { href: this.listAddress(), title: "Esc" },
        place < 0 ? "All groups" : `${(place + 1).toLocaleString("en")} of ${counted(groups.length, "group")}`,
      ),
      el(
        "button",
        {
          type: "button",
          title: "Previous (k)",
          "aria-label": "Previous group",
          disabled: place < 1 && "",
          onclick: () => this.turn(-1),
        },
        "‹",
      ),
      el(
        "button",
        {
          type: "button",
          title: "Next (j)",
          "aria-label": "Next group",
          disabled: place === groups.length - 1 && "",
          onclick: () => this.turn(1),
        },
        "›",
      ),
    ]);
  }

  turn(by) {
    const next = this.groups[this.groups.findIndex((group) => group.key === lastGroupKey) + by];
    if (next) amend({ file: next.file, id: next.group_id });
  }
}
