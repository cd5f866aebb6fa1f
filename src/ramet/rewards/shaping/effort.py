"""`shaping.effort_levels`: a prompt that asks for low effort pays more for a shorter rollout."""

from collections.abc import Iterator, Sequence

from pydantic import NonNegativeFloat, PositiveInt

from ramet.records import Task
from ramet.rewards.group import Group
from ramet.rewards.shaping.stage import Change, Stage, StageContext, StageSettings, generated_tokens


class EffortSettings(StageSettings):
    low_string: str = ""
    """A prompt asks for low effort if its last user message holds this text. Empty switches the stage off."""
    low_weight: NonNegativeFloat = 0.0
    """The bonus of an empty answer, as a share of its reward, up to 1. A value of 0 switches the stage off."""
    low_penalty: NonNegativeFloat = 1.0
    """The weight of the penalty beyond `low_ub`."""
    low_ub: PositiveInt = 64000
    """The number of generated tokens at which the bonus turns into a penalty."""

    @property
    def adds_bonus(self) -> bool:
        return bool(self.low_string and self.low_weight)

    def cautions(self, earlier: Sequence[StageSettings]) -> Iterator[str]:
        if not self.adds_bonus:
            yield "shaping.effort_levels is off: it needs both a low_string and a low_weight above 0."

    def build(self, context: StageContext) -> Stage | None:
        return self._shape if self.adds_bonus else None

    def applies_to(self, task: Task) -> bool:
        asked = (message["content"] for message in reversed(task.prompt.messages) if message["role"] == "user")
        return self.adds_bonus and self.low_string in next(asked, "")

    def _shape(self, group: Group) -> list[Change]:
        lengths = [generated_tokens(rollout.completion) for rollout in group.rollouts]
        if self.applies_to(group.task):
            return list(map(self._low_effort_change, lengths, group.rewards))
        return [Change(metrics={"mean_length_high": length, "median_length_high": length}) for length in lengths]

    def _low_effort_change(self, length: int, reward: float) -> Change:
        term = min(1.0, self.low_weight * (1 - length / self.low_ub))
        # Multiplying a negative reward would make the shorter of two bad answers the worse one.
        factor = 1 + max(term, 0) * (reward > 0)
        offset = self.low_penalty * min(term, 0)
        rewards = {"mean_length_reward_low": term, "mean_reward_low": reward * factor + offset}
        return Change(factor, offset, {"mean_length_low": length, "median_length_low": length, **rewards})
