"""What a shaping stage is, and the stages that look at one rollout's reward and length alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ramet.errors import NotScored
from ramet.records import Completion, Shaped, Task
from ramet.rewards.shaping.settings import EffortSettings, OverlongSettings, ScalingSettings


@dataclass(frozen=True, slots=True)
class Change:
    """The reward becomes `reward * factor + offset`. In this form it can be applied to the components too."""

    factor: float = 1.0
    offset: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)


Rollout: TypeAlias = tuple[Completion, Shaped]
"""A scored rollout, and its reward so far."""
Stage: TypeAlias = Callable[[Task, Sequence[Rollout]], list[Change]]
"""A change for each rollout of a group. Raises `NotScored` if the group lacks what the stage needs."""


def generated_tokens(completion: Completion) -> int:
    """Over all turns, so that tokens cannot be moved to one that is not measured."""
    if not completion.num_sampled and any(any(map(r.message.get, _SAID)) for r in completion.replies):
        raise NotScored("it needs a rollout's length, and this one has neither token ids nor a usage count")
    return completion.num_sampled


_SAID = ("content", "reasoning_content", "tool_calls")


def asks_for_low_effort(settings: EffortSettings, task: Task) -> bool:
    asked = (message["content"] for message in reversed(task.prompt.messages) if message["role"] == "user")
    return settings.enabled and settings.low_string in next(asked, "")


def effort(settings: EffortSettings, task: Task, group: Sequence[Rollout]) -> list[Change]:
    def change(length: int, reward: float) -> Change:
        if not asks_for_low_effort(settings, task):
            return Change(metrics={"mean_length_high": length, "median_length_high": length})
        term = min(1.0, settings.low_weight * (1 - length / settings.low_ub))
        # Multiplying a negative reward would make the shorter of two bad answers the worse one.
        factor, offset = 1 + max(term, 0) * (reward > 0), settings.low_penalty * min(term, 0)
        lengths = {"mean_length_low": length, "median_length_low": length}
        return Change(
            factor, offset, lengths | {"mean_length_reward_low": term, "mean_reward_low": reward * factor + offset}
        )

    return [change(generated_tokens(completion), shaped.reward) for completion, shaped in group]


def scaling(settings: ScalingSettings, _: Task, group: Sequence[Rollout]) -> list[Change]:
    slope = (settings.target_max - settings.target_min) / (settings.source_max - settings.source_min)

    def change(reward: float) -> Change:
        clamped = min(max(reward, settings.source_min), settings.source_max)
        offset = settings.target_min + slope * (clamped - reward - settings.source_min)
        return Change(slope, offset, {"reward_scaling/clamped_frac": clamped != reward})

    return [change(shaped.reward) for _, shaped in group]


def overlong(settings: OverlongSettings, _: Task, group: Sequence[Rollout]) -> list[Change]:
    if (share := settings.stop_properly_penalty_coef) is not None:
        # Multiplying a negative reward would pay for being cut off.
        return [Change(share if completion.truncated and shaped.reward > 0 else 1.0) for completion, shaped in group]
    most, buffer = settings.max_response_length or 0, settings.overlong_buffer_length or 1
    excess = ((generated_tokens(completion) - most + buffer) / buffer for completion, _ in group)
    return [Change(offset=-(settings.overlong_buffer_penalty or 0) * min(1, max(0, each))) for each in excess]
