"""Rules on whether the rewards carry a signal, and the right one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ramet.records import Outcome
from ramet.report.diagnosis.history import FEW_STEPS, POSSIBLE, Finding, RunHistory, Span, Trend, rounded, surely_above

_SCORED = (Outcome.TRAINED, Outcome.NO_SIGNAL, Outcome.STALE)
_FEW_GROUPS = 15
_COLLAPSED_NATS = 0.05


def no_spread(history: RunHistory) -> Iterator[Finding]:
    for whole in history.trained():
        stall = _stall(history, whole)
        if stall:
            yield stall
            continue
        span = history.recent(whole, whole.prompts(*_SCORED), _FEW_GROUPS)
        flat = span.prompts(Outcome.NO_SIGNAL).sum()
        count = span.prompts(*_SCORED).sum()
        enough = count >= (_FEW_GROUPS if len(span) >= history.min_steps else 2 * _FEW_GROUPS)
        if not enough or not surely_above(flat / count, count, 0.78):
            continue
        evidence = (
            f"In {flat:.0f} of the {count:.0f} groups in {span.when} no rollout had an advantage over its siblings. "
            f"Their mean reward is {rounded(span.mean('reward'))}."
        )
        found = partial(Finding.at, span, metric="prompts/no_signal", evidence=evidence)
        if span.is_mastered():
            advice = "Stop here, or give data.train harder ones."
            yield found("learned", title="These prompts are learned", advice=advice, severity="note")
        elif flat < count and history.setting("grpo.use_dynamic_sampling"):
            advice = "Dynamic sampling replaces them, which costs time. Take such rows out of data.train."
            yield found("few_spread", title="Few groups have a spread", advice=advice, severity="note")
        else:
            yield found("no_spread", title="No reward spread", advice=_to_spread(history, span))


def _stall(history: RunHistory, whole: Span) -> Finding | None:
    """The model always solves some prompts and never the others, so neither kind can teach it anything."""
    span = whole[len(whole) // 2 :]
    if len(span) < FEW_STEPS or span.judges() or span.is_self_play():
        return None
    if history.setting("grpo.use_dynamic_sampling") or _lost_spread(history, span):
        return None
    flat = span.prompts(Outcome.NO_SIGNAL).sum()
    count = span.prompts(*_SCORED).sum()
    best, width = span.reward_range()
    reward = span.mean("reward")
    is_between = best - 0.9 * width < reward < best - width / 5 and not span[-history.min_steps :].is_mastered()
    is_moving = abs(Trend.of(span, "reward").score) >= POSSIBLE
    if not is_between or is_moving or not surely_above(flat / max(1, count), count, 0.65):
        return None
    evidence = (
        f"In {span.when} the reward stayed near {rounded(reward)}, where the best is {rounded(best)}, and "
        f"{flat:.0f} of the {count:.0f} groups had no spread. The model solves some prompts always, and others never."
    )
    advice = (
        "Raise grpo.num_generations_per_prompt, so that a rare success is found. Start again, or from an earlier "
        "checkpoint, where it was less rare."
    )
    return Finding.at(span, "stalled", "reward", "The run has stalled", evidence, advice)


def _lost_spread(history: RunHistory, span: Span) -> str | None:
    """What takes away a spread that the raw rewards may have had."""
    if history.setting("grpo.overlong_filtering") and span.mean("truncation_rate") > 0.5:
        return "grpo.overlong_filtering keeps truncated rollouts out of the loss. Switch it off, or let them finish."
    if span.mean("reward") != 0 and span.mean("shaped_reward") == 0:
        return "Shaping has made every reward 0. Look at shaping.reward_penalties and shaping.reward_scaling."
    return None


def _to_spread(history: RunHistory, span: Span) -> str:
    return _lost_spread(history, span) or (
        "The model learns only where rollouts of one prompt score differently. If it always succeeds, use harder "
        "prompts. If never, check that the reward finds the answer, then use easier prompts or partial credit, or "
        "raise grpo.num_generations_per_prompt or policy.generation.temperature."
    )


def entropy_collapse(history: RunHistory) -> Iterator[Finding]:
    """A model that has become certain of the best answers has not collapsed."""
    run = history.train.span()
    entropies = run.known("approx_entropy")
    span = run[-5:]
    if len(entropies) <= len(span) or not history.rewarded():
        return
    # A step without signal measures a single rollout, so one of the five may be far off.
    before = entropies[:5].max()
    now = sorted(entropies[-5:])[-2]
    if now < min(_COLLAPSED_NATS, before / 10) and not span.is_mastered():
        evidence = (
            f"It fell from {before:.2f} nats for each token to {now:.3f} in {span.when}, where the reward is "
            f"{rounded(span.mean('reward'))}. A model that always gives the same answer cannot find a better one."
        )
        advice = "From an earlier checkpoint, lower policy.optimizer.lr or raise loss_fn.reference_policy_kl_penalty."
        yield Finding.at(span, "entropy_collapse", "approx_entropy", "Entropy has collapsed", evidence, advice)


def rare_environment(history: RunHistory) -> Iterator[Finding]:
    run = history.train.span()
    named = [name for name in history.setting("env") or () if name not in ("nemo_gym", "vf")]
    spans = [history.train.span(name) for name in dict.fromkeys([*named, *history.train.environments])]
    total = run.prompts().sum()
    even = total / max(1, len(spans))
    if even < 30:
        return
    # Weights say that an uneven mix is meant.
    weighted = any(source.get("weight") for source in history.setting("data.train") or ())
    for span in spans:
        drawn = span.prompts().sum()
        if drawn >= even / (100 if weighted else 10):
            continue
        evidence = f"It got {drawn:.0f} of the {total:.0f} prompts in {run.when}, where an even share is {even:.0f}."
        advice = "Give its rows a source of their own in data.train, with a higher weight"
        advice += "." if history.setting("data.shuffle") else ", or set data.shuffle."
        held_out = not drawn and bool(history.setting("data.validation"))
        advice += " If it is only for validation, all is well." if held_out else ""
        # One that was never drawn has no curve of its own.
        shown = replace(run, env=span.env) if drawn else run
        found = Finding.at(shown, "starved", "num_rollouts", "Starved of prompts", evidence, advice)
        yield replace(found, env=span.env, severity="note" if held_out else "warning")
