"""Statistics of rollouts. Those of a batch are taken over its rollouts, never averaged from its groups'."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, median, stdev

from ramet.records import Completion, Metrics, PromptGroupRecord


def summarize(completions: Sequence[Completion]) -> Metrics:
    played = [completion for completion in completions if completion.turns]
    rewards = [completion.reward for completion in completions if completion.reward is not None]
    named: defaultdict[str, list[float]] = defaultdict(list)
    for score in (completion.score for completion in completions):
        for prefix, values in (("reward", score.components), ("metric", score.metrics)):
            for name, value in values.items():
                if math.isfinite(value):
                    named[f"{prefix}/{name}"].append(value)
    return {
        "reward": mean(rewards),
        "num_rollouts": len(completions),
        "num_unscored_rollouts": len(completions) - len(rewards),
        "truncation_rate": mean(completion.truncated for completion in played),
        "mean_prompt_length": mean(len(completion.turns[0].prompt_ids) for completion in played),
        "total_num_tokens": sum(map(_length, played)),
        **_family("total_reward", rewards),
        **_family("gen_tokens_per_sample", [completion.num_sampled for completion in played]),
        **_family("total_tokens_per_sample", list(map(_length, played))),
        **_family("turns_per_sample", [len(completion.turns) for completion in played]),
        **{name: fmean(values) for name, values in sorted(named.items())},
    }


def summarize_groups(records: Sequence[PromptGroupRecord]) -> Metrics:
    return summarize([completion for record in records for completion in record.completions])


def breakdown(
    prefix: str,
    labelled: Iterable[tuple[str, PromptGroupRecord]],
    measure: Callable[[Sequence[PromptGroupRecord]], Metrics],
) -> Metrics:
    """The metrics of the records under each label, as `prefix/label/metric`, without the spreads."""
    parts: defaultdict[str, list[PromptGroupRecord]] = defaultdict(list)
    for label, record in labelled:
        parts[label].append(record)
    return {
        f"{prefix}/{label}/{name}": value
        for label, records in sorted(parts.items())
        for name, value in measure(records).items()
        if not name.endswith(("/min", "/max", "/median", "/stddev")) or name.startswith(("reward/", "metric/"))
    }


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _length(completion: Completion) -> int:
    return len(completion.turns[-1].prompt_ids) + len(completion.turns[-1].token_ids)


def _family(name: str, values: Sequence[float]) -> Metrics:
    return {
        f"{name}/mean": mean(values),
        f"{name}/min": min(values, default=None),
        f"{name}/max": max(values, default=None),
        f"{name}/median": median(values) if values else None,
        f"{name}/stddev": stdev(values) if len(values) > 1 else None,
    }
