"""Rules on where a run is heading. They compare the first third of a span with its last."""

from collections.abc import Iterator

from ramet.records import Outcome
from ramet.report.diagnosis.history import CLEAR, FEW_STEPS, POSSIBLE, Finding, RunHistory, Severity, Span, Trend

_STEPS_TO_MOVE = 60


def _spans(whole: Span) -> list[Span]:
    """The later half as well, since a run may gain at first and go astray afterwards."""
    return [span for span in (whole, whole[len(whole) // 2 :]) if len(span) >= FEW_STEPS]


def _has_gained(history: RunHistory, span: Span, reward: Trend) -> bool:
    """A judge's rewards are relative to their group, so only its win rate can show a gain."""
    validations = history.validation.span(span.env)[-1:]
    wins = (validations.mean(f"judge/{judge}/win_rate") for judge in span.judges())
    return reward.score >= POSSIBLE or span.is_self_play() or any(rate > 0.6 for rate in wins)


def reward_hacking(history: RunHistory) -> Iterator[Finding]:
    for whole in history.trained():
        if not whole.names("shaping/"):
            continue
        for span in _spans(whole):
            raw, shaped = Trend.of(span, "reward"), Trend.of(span, "shaped_reward")
            stages = {stage: Trend.of(span, f"shaping/{stage}") for stage in span.names("shaping/")}
            stage = max(stages, key=lambda name: stages[name].change)
            rising = shaped.score >= POSSIBLE and stages[stage].score >= CLEAR
            if rising and raw.change < shaped.change / 4 and not _has_gained(history, span, raw):
                evidence = (
                    f"Over {span.when} the shaped reward went {shaped}, and the raw one {raw}. "
                    f"What {stage} adds went {stages[stage]}."
                )
                advice = f"This looks like reward hacking of the shaping. Unless it is meant, weaken shaping.{stage}."
                title = "The shaped reward rises, and the raw one does not"
                severity: Severity = "note" if span[-history.min_steps :].is_mastered() else "warning"
                yield Finding.at(span, "shaping_gamed", "shaped_reward", title, evidence, advice, severity)
                break


def length_growth(history: RunHistory) -> Iterator[Finding]:
    metric = "gen_tokens_per_sample/mean"
    for whole in history.rewarded():
        for span in _spans(whole):
            length = Trend.of(span, metric)
            reward = Trend.of(span, "reward")
            if length.score >= CLEAR and length.after > 1.3 * length.before and not _has_gained(history, span, reward):
                evidence = f"Over {span.when} they went {length} tokens, and the reward {reward}."
                advice = (
                    "Look for padding and repetition in `ramet view`. shaping.length_penalty or shaping.reward_shaping "
                    "puts a price on length."
                )
                yield Finding.at(span, "length_growth", metric, "Answers grow without gain", evidence, advice)
                break


def no_progress(history: RunHistory) -> Iterator[Finding]:
    for whole in history.rewarded():
        if whole.judges() or whole.is_self_play() or whole[-history.min_steps :].is_mastered():
            continue
        trends = ((span, Trend.of(span, "reward")) for span in _spans(whole))
        fallen = [span for span, each in trends if each.score <= -CLEAR and -each.change > whole.reward_range()[1] / 20]
        with_signal = int((whole.prompts(Outcome.TRAINED) > 0).sum())
        reward = Trend.of(whole, "reward")
        if fallen:
            evidence = f"Over {fallen[0].when} it went {Trend.of(fallen[0], 'reward')}."
            advice = (
                "Go back to an earlier checkpoint, and lower policy.optimizer.lr or raise grpo.num_prompts_per_step. "
                "If the rows get harder as they go, set data.shuffle."
            )
            yield Finding.at(fallen[0], "falling", "reward", "The reward is falling", evidence, advice)
        elif with_signal >= _STEPS_TO_MOVE and reward.score < POSSIBLE:
            evidence = f"{with_signal} steps had a signal, yet over {whole.when} it went {reward}."
            advice = (
                "See in `ramet view` whether the better answers get the higher rewards. If so, raise "
                f"policy.optimizer.lr from {history.setting('policy.optimizer.lr')}, or grpo.num_prompts_per_step."
            )
            yield Finding.at(whole, "flat", "reward", "The reward does not rise", evidence, advice)
