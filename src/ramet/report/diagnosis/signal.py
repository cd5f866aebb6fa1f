"""Rules on whether the rewards carry a signal, and the right one."""

from collections.abc import Iterator

from ramet.records import Outcome
from ramet.report.diagnosis.case import Case, Finding, is_mastered, judges_of
from ramet.report.diagnosis.history import Span, figure, surely_above

_FEW_GROUPS = 15
_FEW_VERDICTS = 12
_COLLAPSED_NATS = 0.05


def no_spread(case: Case) -> Iterator[Finding]:
    for whole in case.trained():
        scored = (Outcome.TRAINED, Outcome.NO_SIGNAL, Outcome.STALE)
        span = case.lately(whole, whole.prompts(*scored), _FEW_GROUPS)
        flat, count = span.prompts(Outcome.NO_SIGNAL).sum(), span.prompts(*scored).sum()
        if len(span) < case.patience or count < _FEW_GROUPS or not surely_above(flat / count, count, 0.78):
            continue
        evidence = (
            f"In {flat:.0f} of the {count:.0f} groups in {span.when} no rollout had an advantage over its siblings. "
            f"Their mean reward is {figure(span.mean('reward'))}."
        )
        if is_mastered(span):
            title, advice = "These prompts are learned", "Stop here, or give data.train harder ones."
            yield Finding.at(span, "learned", "prompts/no_signal", title, evidence, advice, "note")
        else:
            yield Finding.at(
                span, "no_spread", "prompts/no_signal", "No reward spread", evidence, _to_spread(case, span)
            )


def _to_spread(case: Case, span: Span) -> str:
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


def entropy_collapse(case: Case) -> Iterator[Finding]:
    """A model that has become certain of the best answers has not collapsed."""
    run = case.train.span()
    entropies, span = run.known("approx_entropy"), run[-5:]
    if len(entropies) <= len(span):
        return
    before, now = entropies[:5].max(), entropies[-5:].mean()
    if now < min(_COLLAPSED_NATS, before / 10) and not is_mastered(span):
        evidence = (
            f"It fell from {before:.2f} nats for each token to {now:.3f} in {span.when}, where the reward is "
            f"{figure(span.mean('reward'))}. A model that always gives the same answer cannot find a better one."
        )
        advice = "From an earlier checkpoint, lower policy.optimizer.lr or raise loss_fn.reference_policy_kl_penalty."
        yield Finding.at(span, "entropy_collapse", "approx_entropy", "Entropy has collapsed", evidence, advice)


def judge_bias(case: Case) -> Iterator[Finding]:
    for span in case.played():
        for judge in judges_of(span):
            yield from _position_bias(case, span, judge)
            yield from _length_bias(case, span, judge)


def _position_bias(case: Case, whole: Span, judge: str) -> Iterator[Finding]:
    own = f"judge/{judge}/"
    span = case.lately(whole, whole.values(f"{own}num_verdicts"), 100)
    lead, count = span.total(f"{own}num_net_first"), span.total(f"{own}num_verdicts")
    if count < _FEW_VERDICTS or abs(lead) <= count / 2:
        return
    evidence = (
        f"It prefers whichever answer is shown {'first' if lead > 0 else 'second'}: {lead / count:+.2f} over "
        f"{count:.0f} verdicts in {span.when}, where 0 is fair."
    )
    settings = (case.setting("judges") or {}).get(judge, {})
    if settings.get("both_orders") and settings.get("model"):
        advice = f"Both orders cancel that, but such verdicts give no signal. Try a stronger judges.{judge}.model."
    else:
        advice = f"That becomes reward, unless each pair is shown in both orders, as with judges.{judge}.both_orders."
    title = f"The judge {judge!r} has a position bias"
    yield Finding.at(span, "judge_bias", f"{own}position_bias", title, evidence, advice)


def _length_bias(case: Case, whole: Span, judge: str) -> Iterator[Finding]:
    own = f"judge/{judge}/"
    span = case.lately(whole, whole.values(f"{own}num_rankings"), 50)
    lead, count = span.total(f"{own}num_net_longer"), span.total(f"{own}num_rankings")
    if count < _FEW_VERDICTS or abs(lead) <= count * 0.7:
        return
    evidence = (
        f"Of two answers it prefers the {'longer' if lead > 0 else 'shorter'} {(1 + abs(lead) / count) / 2:.0%} of the "
        f"time, over {count:.0f} groups in {span.when}."
    )
    advice = (
        f"Unless that is meant, say so in judges.{judge}.default_principle, or offset it with shaping.length_penalty."
    )
    title = f"The judge {judge!r} has a length bias"
    yield Finding.at(span, "judge_bias", f"{own}length_bias", title, evidence, advice)


def rare_environment(case: Case) -> Iterator[Finding]:
    """Weights say that the mix is meant."""
    spans, run = case.trained(), case.train.span()
    if len(spans) < 2 or any(source.get("weight") for source in case.setting("data.train") or ()):
        return
    even = run.prompts().sum() / len(spans)
    for span in spans:
        if (drawn := span.prompts().sum()) < even / 10 and even >= 30:
            evidence = (
                f"It got {drawn:.0f} of the {run.prompts().sum():.0f} prompts in {run.when}, "
                f"where an even share is {even:.0f}."
            )
            advice = "Give its rows a source of their own in data.train, with a weight" + (
                "." if case.setting("data.shuffle") else ", or set data.shuffle."
            )
            yield Finding.at(span, "starved", "num_rollouts", "Starved of prompts", evidence, advice)
