"""Rules on rollouts that go wrong before their rewards can teach anything."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ramet.records import Outcome
from ramet.report.diagnosis.history import Finding, RunHistory, Span, Values, surely_above

_GAP = "token_mult_prob_error"
_MISMATCH = "on_policy_mult_prob_error"
_WIDE = 1.05
_WIDE_OFF_POLICY = 2.0
_LASTING_STEPS = 3
_RECENT_STEPS = 20
_ENOUGH_TOKENS = 128

_REMEDIES = {
    Outcome.FAILED: "The ledger gives each one's reason. Fix that, or allow more under rollout_failure.",
    Outcome.SKIPPED: "The ledger gives each one's reason. Long prompts need a higher policy.max_total_sequence_length.",
}


def sampler_mismatch(history: RunHistory) -> Iterator[Finding]:
    run = history.train.span()[-_RECENT_STEPS:]
    wide = np.flatnonzero(_disagrees(run))
    if not len(wide):
        return
    metric = _MISMATCH if np.isfinite(run.values(_MISMATCH)[wide]).all() else _GAP
    evidence = (
        f"{metric}, which is 1 when they agree, was above {_WIDE:g} on {len(wide)} of the last {len(run)} steps, "
        f"and at most {_mismatches(run)[wide].max():.3f}."
    )
    advice = (
        "The gradient is for other probabilities than those that were sampled. Give both the same weights and "
        "policy.precision; meanwhile loss_fn.use_importance_sampling_correction corrects for it, and "
        "grpo.seq_logprob_error_threshold leaves out the worst rollouts."
    )
    span = run[wide[0] : wide[-1] + 1]
    yield Finding.at(span, "sampler_mismatch", metric, "Sampler and learner disagree", evidence, advice)


def stale_rollouts(history: RunHistory) -> Iterator[Finding]:
    """One rare token can dominate a step's gap, so it must last. A mismatch would widen it too, and comes first."""
    run = history.train.span()[-_RECENT_STEPS:]
    gaps = run.values(_GAP)
    wide = np.flatnonzero((gaps > _WIDE_OFF_POLICY) & _is_off_policy(run))
    lasting = wide[_LASTING_STEPS - 1 :] - wide[: 1 - _LASTING_STEPS] == _LASTING_STEPS - 1
    if not lasting.any() or _disagrees(run).any():
        return
    evidence = (
        f"{_GAP}, which is 1 for tokens of the present weights, was above {_WIDE_OFF_POLICY:g} on {len(wide)} of the "
        f"last {len(run)} steps, and at most {gaps[wide].max():.3f}."
    )
    advice = "The rollouts are too far off-policy. Lower grpo.max_trajectory_age_steps or policy.optimizer.lr."
    yield Finding.at(run[wide[0] : wide[-1] + 1], "stale_rollouts", _GAP, "Rollouts are too stale", evidence, advice)


def _is_off_policy(run: Span) -> NDArray[np.bool_]:
    return run.values("max_trajectory_age") > 0


def _mismatches(run: Span) -> Values:
    """On equal weights. In a run folder without that metric, the whole gap is the same where no token is stale."""
    measured = run.values(_MISMATCH)
    return np.where(np.isnan(measured) & ~_is_off_policy(run), run.values(_GAP), measured)


def _disagrees(run: Span) -> NDArray[np.bool_]:
    """A step with stale tokens may have only a few others, whose mean is allowed its greater standard error."""
    counts = np.where(_is_off_policy(run), run.values("num_on_policy_tokens"), _ENOUGH_TOKENS)
    allowance = (_WIDE - 1) * np.sqrt(_ENOUGH_TOKENS / counts.clip(1, _ENOUGH_TOKENS))
    bounds: Values = 1 + allowance
    return _mismatches(run) > bounds


def lost_prompts(history: RunHistory) -> Iterator[Finding]:
    for whole in history.trained():
        span = history.recent(whole, whole.prompts(), 16)
        lost = {outcome: span.prompts(outcome).sum() for outcome in _REMEDIES}
        drawn = span.prompts().sum()
        if drawn and surely_above(sum(lost.values()) / drawn, drawn, 1 / 3):
            terms = " and ".join(f"{count:.0f} ended as {outcome}" for outcome, count in lost.items() if count)
            evidence = f"Of its {drawn:.0f} prompts in {span.when}, {terms}."
            worst = max(lost, key=lambda outcome: lost[outcome])
            yield Finding.at(span, "starved", f"prompts/{worst}", "Starved of prompts", evidence, _REMEDIES[worst])


def truncation(history: RunHistory) -> Iterator[Finding]:
    for whole in history.played():
        span = history.recent(whole, whole.values("num_rollouts"), 32)
        share = span.mean("truncation_rate")
        count = span.total("num_rollouts")
        if not surely_above(share, count, 0.75):
            continue
        limit = history.setting("policy.generation.max_new_tokens")
        length = span.mean("gen_tokens_per_sample/mean")
        if limit and length >= 0.75 * limit and span.mean("end_reason/length") > span.mean("end_reason/context"):
            advice = f"Raise policy.generation.max_new_tokens from {limit}."
        else:
            advice = "Raise policy.max_total_sequence_length, or the limit that the rows or the environment set."
        advice += " If the model never stops, check its chat template and policy.generation.stop_strings."
        evidence = f"{share:.0%} of the {count:.0f} rollouts in {span.when} were cut off, at about {length:.0f} tokens."
        yield Finding.at(span, "truncated", "truncation_rate", "Most rollouts are truncated", evidence, advice)


def tool_errors(history: RunHistory) -> Iterator[Finding]:
    for whole in history.played():
        span = history.recent(whole, whole.values("tool_calls_per_sample") * whole.values("num_rollouts"), 32)
        calls = span.mean("tool_calls_per_sample") * span.total("num_rollouts")
        errors = span.mean("tool_errors_per_sample") * span.total("num_rollouts")
        if calls > 0 and surely_above(errors / calls, calls, 0.6):
            evidence = f"{errors:.0f} of the {calls:.0f} calls in {span.when} were malformed or raised an error."
            advice = (
                "Read the tools' replies in `ramet view`. If the calls are malformed, show one in the system_prompt, "
                "or raise policy.generation.max_new_tokens so that they are not cut off."
            )
            yield Finding.at(span, "tool_errors", "tool_errors_per_sample", "Most tool calls fail", evidence, advice)
