from typing import Literal

from ramet.settings import Conflicts, Settings


class EstimatorSettings(Settings):
    name: Literal["grpo", "gdpo", "reinforce_plus_plus"] = "grpo"
    """The advantage estimator. `gdpo` normalises each reward component on its own, and needs at least two."""
    normalize_rewards: bool = True
    """Divide by the group's standard deviation."""
    use_leave_one_out_baseline: bool = True
    """Compare each rollout with the mean of the others, not of the whole group."""
    use_leave_one_out_std: bool = False
    """Leave the rollout out of the standard deviation too, as NeMo RL does. An outlier among near-equal rewards then
    gets a huge advantage."""
    reward_weights: list[float] | dict[str, float] | None = None
    """The weights of `gdpo`'s components: by name, or as a list in the order of the sorted names. Null is all 1."""
    minus_baseline: bool = True
    """Subtract the group's mean before `reinforce_plus_plus` normalises over the batch."""

    @property
    def min_group_size(self) -> int:
        """The fewest scored rollouts that a group needs to be of use."""
        return 2 if self.minus_baseline else 1

    def conflicts(self) -> Conflicts:
        if self.name != "gdpo":
            yield from self.without_effect("unless name is gdpo", "reward_weights")
        if self.name == "reinforce_plus_plus":
            group_keys = ("normalize_rewards", "use_leave_one_out_baseline", "use_leave_one_out_std")
            yield from self.without_effect("with reinforce_plus_plus", *group_keys)
            return
        yield from self.without_effect("unless name is reinforce_plus_plus", "minus_baseline")
        if not self.normalize_rewards:
            yield from self.without_effect("without normalize_rewards", "use_leave_one_out_std")


class AdvantageSettings(Settings):
    advantage_clip_low: float | None = None
    """The lowest advantage."""
    advantage_clip_high: float | None = None
    """The highest advantage."""
    adv_estimator: EstimatorSettings = EstimatorSettings()

    def conflicts(self) -> Conflicts:
        yield from super().conflicts()
        if (self.advantage_clip_low or 0) > 0:
            yield "advantage_clip_low", "is above 0, which would reward every rollout"
        if (self.advantage_clip_high or 0) < 0:
            yield "advantage_clip_high", "is below 0, which would punish every rollout"
