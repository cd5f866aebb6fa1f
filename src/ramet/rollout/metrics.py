"""Statistics of rollouts. Those of a batch are taken over its rollouts, never averaged from its groups'."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean, median
from typing import get_args

from ramet.records import Completion, EndReason, Metrics, Objective, PromptGroupRecord

_FAMILIES = ("total_reward", "gen_tokens_per_sample", "total_tokens_per_sample", "turns_per_sample")
_SPREADS = ("min", "max", "median", "stddev")
_RATES = {
    "num_invalid_tool_calls": ("invalid_tool_call_rate", "num_assistant_messages"),
    "num_malformed_thinking": ("malformed_thinking_rate", "num_assistant_messages"),
    "num_malformed": ("malformed_rate", "num_calls"),
    "num_failed": ("failure_rate", "num_comparisons"),
    "num_net_first": ("position_bias", "num_verdicts"),
    "num_net_longer": ("length_bias", "num_rankings"),
    "num_wins": ("win_rate", "num_duels"),
}
"""For a count: the name of its rate, and the count that it is a share of."""
_END_REASONS = get_args(EndReason)


class RolloutStatistics:
    """Takes rollouts one by one and keeps none of them, so an evaluation of any size fits in memory."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[float]] = {name: Counter() for name in _FAMILIES}
        self._sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._totals: defaultdict[str, float] = defaultdict(int)
        self._medians: defaultdict[str, Counter[float]] = defaultdict(Counter)
        self._endings: Counter[str] = Counter()
        self._unscored = 0

    def add(self, record: PromptGroupRecord) -> None:
        for completion in record.completions:
            self._add(completion)
            self._add_tokens(completion, record.objective)
            lacks_reward = completion.reward is None and record.objective == "reward" and not completion.is_idle
            self._unscored += lacks_reward or completion.error is not None
        self._note(record.metrics)

    def _add(self, completion: Completion) -> None:
        self._endings[completion.end_reason] += 1
        if completion.reward is not None:
            self._counts["total_reward"][completion.reward] += 1
        replies = completion.replies
        if replies:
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
        self._add_role(completion)
        shaped = completion.shaped
        if shaped:
            self.observe("shaped_reward", shaped.reward)
            self._note(shaped.metrics)
            for stage, change in shaped.changes.items():
                self.observe(f"shaping/{stage}", change)

    def _add_role(self, completion: Completion) -> None:
        role = completion.score.role
        if role is not None:
            self.observe(f"role_idle_rate/{role}", completion.is_idle)
            if completion.reward is not None:
                self.observe(f"role_reward/{role}", completion.reward)

    def _add_tokens(self, completion: Completion, objective: Objective) -> None:
        turns = completion.turns
        if completion.teacher:
            log_ratio = sum(sum(turn.logprobs) for turn in turns) - float(completion.teacher.logprobs.sum())
            self.observe("teacher_kl", log_ratio, completion.num_sampled)
        if objective == "sft" and turns and turns[0].logprobs:
            self.observe("sft_loss", -sum(sum(turn.logprobs) for turn in turns), completion.num_sampled)

    def _note(self, metrics: Mapping[str, float]) -> None:
        """A metric's name says how it is aggregated: `num_` by its sum, `median_` by its median, others by the mean."""
        for name, value in metrics.items():
            kind = name.rpartition("/")[2]
            if kind.startswith("num_"):
                self._totals[name] += value
            elif kind.startswith("median_"):
                self._medians[name][value] += 1
            else:
                self.observe(name, value)

    def observe(self, name: str, value: float, count: int = 1) -> None:
        """Add a value, or the sum of `count` values, to a metric that is a mean."""
        if math.isfinite(value):
            total = self._sums[name]
            total[0] += value
            total[1] += count

    def metrics(self) -> Metrics:
        rollouts = self._endings.total()
        families = {key: value for name in _FAMILIES for key, value in _family(name, self._counts[name]).items()}
        return {
            "reward": families["total_reward/mean"],
            "shaped_reward": None,
            "num_rollouts": rollouts,
            "num_unscored_rollouts": self._unscored,
            "truncation_rate": None,
            "total_num_tokens": sum(length * n for length, n in self._counts["total_tokens_per_sample"].items()),
            **families,
            **{f"end_reason/{name}": self._endings[name] / rollouts if rollouts else None for name in _END_REASONS},
            **{name: total / count for name, (total, count) in sorted(self._sums.items())},
            **{name: float(median(counts.elements())) for name, counts in sorted(self._medians.items())},
            **dict(sorted(self._totals.items())),
            **dict(sorted(_rates(self._totals))),
        }


def summarize(records: Iterable[PromptGroupRecord]) -> Metrics:
    summary = RolloutStatistics()
    for record in records:
        summary.add(record)
    return summary.metrics()


def _rates(totals: Mapping[str, float]) -> Iterator[tuple[str, float | None]]:
    for name, total in totals.items():
        prefix, slash, kind = name.rpartition("/")
        if kind in _RATES:
            rate, among = (prefix + slash + each for each in _RATES[kind])
            yield rate, total / totals[among] if totals.get(among) else None


def labelled(prefix: str, parts: Mapping[str, Metrics]) -> Metrics:
    """Each part's metrics as `prefix/label/metric`, without the spreads other than the reward's range."""
    spreads = {f"{family}/{spread}" for family in _FAMILIES for spread in _SPREADS}
    spreads -= {"total_reward/min", "total_reward/max"}
    return {
        f"{prefix}/{label}/{name}": value
        for label, metrics in sorted(parts.items())
        for name, value in metrics.items()
        if name not in spreads
    }


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _family(name: str, counts: Counter[float]) -> Metrics:
    total = counts.total()
    if not total:
        return {f"{name}/{statistic}": None for statistic in ("mean", *_SPREADS)}
    average = math.fsum(value * count for value, count in counts.items()) / total
    squares = math.fsum(count * (value - average) * (value - average) for value, count in counts.items())
    stddev = (squares / (total - 1)) ** 0.5 if total > 1 else None
    values = average, min(counts), max(counts), float(median(counts.elements())), stddev
    return {f"{name}/{statistic}": value for statistic, value in zip(("mean", *_SPREADS), values, strict=True)}
