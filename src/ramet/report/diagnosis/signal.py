"""Rules on whether the rewards carry a signal, and the right one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ramet.records import Outcome
from ramet.report.diagnosis.history import Span, figure, surely_above
from ramet.report.diagnosis.rule import Finding, RunHistory, is_mastered

_FEW_GROUPS = 15
_COLLAPSED_NATS = 0.05


def no_spread(case: RunHistory) -> Iterator[Finding]:
    for whole in case.trained():
        scored = (Outcome.TRAINED, Outcome.NO_SIGNAL, Outcome.STALE)
        span = case.lately(whole, whole.prompts(*scored), _FEW_GROUPS)
        flat, count = span.prompts(Outcome.NO_SIGNAL).sum(), span.prompts(*scored).sum()
        enough = count >= (_FEW_GROUPS if len(span) >= case.patience else 2 * _FEW_GROUPS)
        if not enough or not surely_above(flat / count, count, 0.78):
            continue
        evidence = (
            f"In {flat:.0f} of the {count:.0f} groups in {span.when} no rollout had an advantage over its siblings. "
            f"Their mean reward is {figure(span.mean('reward'))}."
        )
        found = partial(Finding.at, span, metric="prompts/no_signal", evidence=evidence)
        if is_mastered(span):
            advice = "Stop here, or give data.train harder ones."
            yield found("learned", title="These prompts are learned", advice=advice, severity="note")
        elif flat < count and case.setting("grpo.use_dynamic_sampling"):
            advice = "Dynamic sampling replaces them, which costs time. Take such rows out of data.train."
            yield found("few_spread", title="Few groups have a spread", advice=advice, severity="note")
        else:
            yield found("no_spread", title="No reward spread", advice=_to_spread(case, span))


def _to_spread(case: RunHistory, span: Span) -> str:
    if case.setting("grpo.overlong_filtering") and span.mean("truncation_rate") > 0.5:
        return (
            "grpo.overlong_filtering keeps the truncated rollouts out of the loss. Switch it off, or let them finish."
        )
    if span.mean("reward") != 0 and span.mean("shaped_reward") == 0:
        return "Shaping has made every reward 0. Look at shaping.reward_penalties and shaping.reward_scaling."
    return (
        "The model learns only where rollouts of one prompt score differently. If it always succeeds, use harder "
        "prompts. If never, check that the reward finds the answer, then use easier prompts or partial credit, or "
        "raise grpo.num_generations_per_prompt or policy.generation.temperature."
    )


def entropy_collapse(case: RunHistory) -> Iterator[Finding]:
    """A model that has become certain of the best answers has not collapsed."""
    run = case.train.span()
    entropies, span = run.known("approx_entropy"), run[-5:]
    if len(entropies) <= len(span):
        return
    # A step without signal measures a single rollout, so one of the five may be far off.
    before, now = entropies[:5].max(), sorted(entropies[-5:])[-2]
    if now < min(_COLLAPSED_NATS, before / 10) and not is_mastered(span):
        evidence = (
            f"It fell from {before:.2f} nats for each token to {now:.3f} in {span.when}, where the reward is "
            f"{figure(span.mean('reward'))}. A model that always gives the same answer cannot find a better one."
        )
        advice = "From an earlier checkpoint, lower policy.optimizer.lr or raise loss_fn.reference_policy_kl_penalty."
        yield Finding.at(span, "entropy_collapse", "approx_entropy", "Entropy has collapsed", evidence, advice)


def rare_environment(case: RunHistory) -> Iterator[Finding]:
    run, named = case.train.span(), [name for name in case.setting("env") or () if name not in ("nemo_gym", "vf")]
    spans = [case.train.span(name) for name in dict.fromkeys([*named, *case.train.environments])]
    if (even := (total := run.prompts().sum()) / max(1, len(spans))) < 30:
        return
    # Weights say that an uneven mix is meant.
    weighted = any(source.get("weight") for source in case.setting("data.train") or ())
    for span in spans:
        if (drawn := span.prompts().sum()) >= even / (100 if weighted else 10):
            continue
        evidence = f"It got {drawn:.0f} of the {total:.0f} prompts in {run.when}, where an even share is {even:.0f}."
        advice = "Give its rows a source of their own in data.train, with a higher weight"
        advice += "." if case.setting("data.shuffle") else ", or set data.shuffle."
        held_out = not drawn and bool(case.setting("data.validation"))
        advice += " If it is only for validation, all is well." if held_out else ""
        # One that was never drawn has no curve of its own.
        shown = replace(run, env=span.env) if drawn else run
        found = Finding.at(shown, "starved", "num_rollouts", "Starved of prompts", evidence, advice)
        yield replace(found, env=span.env, severity="note" if held_out else "warning")
