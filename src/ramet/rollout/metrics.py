"""Statistics of rollouts. Those of a batch are taken over its rollouts, never averaged from its groups'."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import get_args

from ramet.records import Completion, EndReason, Metrics

_FAMILIES = ("total_reward", "gen_tokens_per_sample", "total_tokens_per_sample", "turns_per_sample")
_SPREADS = ("min", "max", "median", "stddev")
_END_REASONS = get_args(EndReason)


class Summary:
    """Takes rollouts one by one and keeps none of them, so an evaluation of any size fits in memory."""

    def __init__(self) -> None:
        self._counts: dict[str, defaultdict[float, int]] = {name: defaultdict(int) for name in _FAMILIES}
        self._sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._endings: Counter[str] = Counter()

    def add(self, completion: Completion) -> None:
        self._endings[completion.end_reason] += 1
        if completion.reward is not None:
            self._counts["total_reward"][completion.reward] += 1
        if replies := completion.replies:
            self._counts["gen_tokens_per_sample"][completion.num_sampled] += 1
            self._counts["total_tokens_per_sample"][replies[-1].turn.num_prompt + replies[-1].turn.num_sampled] += 1
            self._counts["turns_per_sample"][len(replies)] += 1
            self.observe("truncation_rate", completion.truncated)
            self.observe("mean_prompt_length", replies[0].turn.num_prompt)
            self.observe("tool_calls_per_sample", sum(len(reply.message.get("tool_calls", ())) for reply in replies))
            self.observe("tool_errors_per_sample", completion.tool_errors)
            self.observe("branches_per_sample", completion.branches)
        for prefix, values in (("reward", completion.score.components), ("metric", completion.score.metrics)):
            for name, value in values.items():
                self.observe(f"{prefix}/{name}", value)

    def observe(self, name: str, value: float) -> None:
        """Add a value to a metric that is a mean."""
        if math.isfinite(value):
            total = self._sums[name]
            total[0] += value
            total[1] += 1

    def metrics(self) -> Metrics:
        rollouts = self._endings.total()
        families = {key: value for name in _FAMILIES for key, value in _family(name, self._counts[name]).items()}
        return {
            "reward": families["total_reward/mean"],
            "num_rollouts": rollouts,
            "num_unscored_rollouts": rollouts - sum(self._counts["total_reward"].values()),
            "truncation_rate": None,
            "total_num_tokens": sum(length * n for length, n in self._counts["total_tokens_per_sample"].items()),
            **families,
            **{f"end_reason/{name}": self._endings[name] / rollouts if rollouts else None for name in _END_REASONS},
            **{name: total / count for name, (total, count) in sorted(self._sums.items())},
        }


def summarize(completions: Iterable[Completion]) -> Metrics:
    summary = Summary()
    for completion in completions:
        summary.add(completion)
    return summary.metrics()


def labelled(prefix: str, parts: Mapping[str, Metrics]) -> Metrics:
    """Each part's metrics as `prefix/label/metric`, without the spreads."""
    spreads = {f"{family}/{spread}" for family in _FAMILIES for spread in _SPREADS}
    return {
        f"{prefix}/{label}/{name}": value
        for label, metrics in sorted(parts.items())
        for name, value in metrics.items()
        if name not in spreads
    }


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _family(name: str, counts: Mapping[float, int]) -> Metrics:
    statistics: Sequence[float | None] = [None] * 5
    if total := sum(counts.values()):
        ordered = sorted(counts.items())
        average = math.fsum(value * count for value, count in ordered) / total
        squares = math.fsum(count * (value - average) * (value - average) for value, count in ordered)
        middle = (_ranked(ordered, (total - 1) // 2) + _ranked(ordered, total // 2)) / 2
        statistics = (
            average,
            ordered[0][0],
            ordered[-1][0],
            middle,
            (squares / (total - 1)) ** 0.5 if total > 1 else None,
        )
    return {f"{name}/{statistic}": value for statistic, value in zip(("mean", *_SPREADS), statistics, strict=True)}


def _ranked(ordered: Sequence[tuple[float, int]], rank: int) -> float:
    for value, count in ordered[:-1]:
        if (rank := rank - count) < 0:
            return value
    return ordered[-1][0]
