"""Rules on rollouts that go wrong before their rewards can teach anything."""

from collections.abc import Iterator

import numpy as np

from ramet.records import Outcome
from ramet.report.diagnosis.case import Case, Finding
from ramet.report.diagnosis.history import surely_above

_GAP = "token_mult_prob_error"
_WIDE, _WIDE_WITH_LAG = 1.05, 2.0
_LASTING_STEPS, _RECENT_STEPS = 3, 20

_REMEDIES = {
    Outcome.FAILED: "The ledger gives each one's reason. Mend that, or allow more under rollout_failure.",
    Outcome.SKIPPED: "The ledger gives each one's reason. Long prompts need a higher policy.max_total_sequence_length.",
}


def sampler_mismatch(case: Case) -> Iterator[Finding]:
    """Tokens of older weights widen the gap, and one rare token can then dominate a step, so there it must last."""
    run = case.train.span()[-_RECENT_STEPS:]
    gaps, aged = run.values(_GAP), run.values("max_trajectory_age") > 0
    wide = np.flatnonzero((gaps > _WIDE) & ~aged)
    drifting = np.flatnonzero((gaps > _WIDE_WITH_LAG) & aged)
    lasting = drifting[_LASTING_STEPS - 1 :] - drifting[: 1 - _LASTING_STEPS] == _LASTING_STEPS - 1
    if len(wide):
        steps, bound = wide, _WIDE
        advice = (
            "The gradient is for other probabilities than those that were sampled. Give both the same weights and "
            "policy.precision; meanwhile loss_fn.use_importance_sampling_correction corrects for it, and "
            "grpo.seq_logprob_error_threshold leaves out the worst rollouts."
        )
    elif lasting.any():
        steps, bound = drifting, _WIDE_WITH_LAG
        advice = "The weights move far within the lag. Lower grpo.max_trajectory_age_steps or policy.optimizer.lr."
    else:
        return
    evidence = (
        f"{_GAP}, which is 1 when they agree, was above {bound:g} on {len(steps)} of the last {len(run)} steps, "
        f"and at most {gaps[steps].max():.3f}."
    )
    span = run[steps[0] : steps[-1] + 1]
    yield Finding.at(span, "sampler_mismatch", _GAP, "Sampler and learner disagree", evidence, advice)


def lost_prompts(case: Case) -> Iterator[Finding]:
    for whole in case.trained():
        span = case.lately(whole, whole.prompts(), 16)
        lost, drawn = {outcome: span.prompts(outcome).sum() for outcome in _REMEDIES}, span.prompts().sum()
        if drawn and surely_above(sum(lost.values()) / drawn, drawn, 1 / 3):
            terms = " and ".join(f"{count:.0f} ended as {outcome}" for outcome, count in lost.items() if count)
            evidence = f"Of its {drawn:.0f} prompts in {span.when}, {terms}."
            worst = max(lost, key=lambda outcome: lost[outcome])
            yield Finding.at(span, "starved", f"prompts/{worst}", "Starved of prompts", evidence, _REMEDIES[worst])


def truncation(case: Case) -> Iterator[Finding]:
    for whole in case.played():
        span = case.lately(whole, whole.values("num_rollouts"), 32)
        share, count = span.mean("truncation_rate"), span.total("num_rollouts")
        if not surely_above(share, count, 0.75):
            continue
        limit, length = case.setting("policy.generation.max_new_tokens"), span.mean("gen_tokens_per_sample/mean")
        if limit and length >= 0.75 * limit and span.mean("end_reason/length") > span.mean("end_reason/context"):
            advice = f"Raise policy.generation.max_new_tokens from {limit}."
        else:
            advice = "Raise policy.max_total_sequence_length, or the limit that the rows or the environment set."
        advice += " If the model never stops, check its chat template and policy.generation.stop_strings."
        evidence = f"{share:.0%} of the {count:.0f} rollouts in {span.when} were cut off, at about {length:.0f} tokens."
        yield Finding.at(span, "truncated", "truncation_rate", "Most rollouts are truncated", evidence, advice)


def tool_errors(case: Case) -> Iterator[Finding]:
    for whole in case.played():
        span = case.lately(whole, whole.values("tool_calls_per_sample") * whole.values("num_rollouts"), 32)
        calls, errors = (
            span.mean(f"tool_{kind}_per_sample") * span.total("num_rollouts") for kind in ("calls", "errors")
        )
        if calls > 0 and surely_above(errors / calls, calls, 0.6):
            evidence = f"{errors:.0f} of the {calls:.0f} calls in {span.when} were malformed or raised an error."
            advice = (
                "Read the tools' replies in `ramet view`. If the calls are malformed, show one in the system_prompt, "
                "or raise policy.generation.max_new_tokens so that they are not cut off."
            )
            yield Finding.at(span, "tool_errors", "tool_errors_per_sample", "Most tool calls fail", evidence, advice)
