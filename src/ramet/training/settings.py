import math
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ramet.records import is_loss
from ramet.rewards.advantages import AdvantageSettings
from ramet.settings import Conflicts, Settings


class GrpoSettings(AdvantageSettings):
    num_prompts_per_step: PositiveInt = 32
    """The number of prompts in one step."""
    num_generations_per_prompt: PositiveInt = 16
    """The number of rollouts of each prompt, which is the group size."""
    max_num_steps: PositiveInt = 1_000_000
    """The run ends after this many steps, or with the data if that comes first."""
    max_num_epochs: PositiveInt | None = 1
    """The number of passes over the data. Null repeats it until `max_num_steps`."""
    max_rollout_turns: PositiveInt = 32
    """The maximum number of model calls in one multi-turn episode."""
    max_trajectory_age_steps: NonNegativeInt = 0
    """The staleness bound: how many steps off-policy a rollout may be. At 0, training is synchronous and on-policy.
    Above 0 it is asynchronous: sampling goes on, on a copy of the weights, while the learner trains."""
    straggler_factor: Annotated[float, Field(ge=1)] | None = 2.0
    """In off-policy training, a group that a step would have to wait for is restarted once for a later step, if it has
    taken this many times the p90 duration of its environment's groups. Null always waits."""
    overlong_filtering: bool = False
    """Keep truncated rollouts out of the loss. Their rewards still count in the baseline."""
    seq_logprob_error_threshold: Annotated[float, Field(gt=1)] | None = None
    """Keep a rollout out of the loss if its own `token_mult_prob_error` is above this. Costs a forward pass."""
    use_dynamic_sampling: bool = False
    """Replace the groups whose rewards are all equal before `shaping.reward_shaping`, by drawing more prompts."""
    dynamic_sampling_max_gen_batches: PositiveInt = 10
    """The limit on sampling rounds in one step. The step then trains on what it has; with nothing, the run fails."""
    batch_multiplier: Annotated[float, Field(ge=1)] = 1.0
    """Each round of dynamic sampling draws this many times `num_prompts_per_step` prompts."""
    val_period: NonNegativeInt = 10
    """Validate every this many steps, if there is validation data. 0 is never."""
    val_at_start: bool = False
    """Validate before the first step."""
    val_at_end: bool | None = None
    """Validate after the last step, so that it can be the best checkpoint. Null does, unless `val_period` is 0."""
    max_val_samples: PositiveInt | None = 256
    """Use a fixed sample of this many rows of each validation set. Null uses all."""
    val_batch_size: PositiveInt = 256
    """The number of validation prompts that run concurrently."""
    val_num_generations_per_prompt: PositiveInt = 1
    """The number of rollouts of each validation prompt, which is the highest k of pass@k."""
    stop_at_validation_metric: str | None = None
    """End the run once this validation metric, such as `reward`, rises to the threshold, or once `sft_loss` or
    `teacher_kl` falls to it."""
    stop_at_validation_threshold: float | None = None
    """The threshold for `stop_at_validation_metric`."""

    @property
    def prompts_per_round(self) -> int:
        return math.ceil(self.num_prompts_per_step * self.batch_multiplier)

    def validates(self, step: int, *, is_last: bool) -> bool:
        if not step:
            return self.val_at_start
        at_end = self.val_period > 0 if self.val_at_end is None else self.val_at_end
        return (self.val_period > 0 and step % self.val_period == 0) or (at_end and is_last)

    def stops_at(self, step: int, validation: Mapping[str, float | None]) -> bool:
        """Whether the run ends here, whatever data is left."""
        if step >= self.max_num_steps:
            return True
        name, threshold = self.stop_at_validation_metric or "", self.stop_at_validation_threshold
        value = validation.get(name)
        if value is None or threshold is None:
            return False
        return value <= threshold if is_loss(name) else value >= threshold

    def conflicts(self) -> Conflicts:
        yield from super().conflicts()
        if self.max_trajectory_age_steps:
            yield from self.without_effect("in off-policy training, which replaces prompts singly", "batch_multiplier")
        else:
            yield from self.without_effect("while max_trajectory_age_steps is 0", "straggler_factor")
        if not self.use_dynamic_sampling:
            keys = ("dynamic_sampling_max_gen_batches", "batch_multiplier")
            yield from self.without_effect("without use_dynamic_sampling", *keys)
        if (self.stop_at_validation_metric is None) != (self.stop_at_validation_threshold is None):
            yield "stop_at_validation_metric", "and stop_at_validation_threshold must be set together"
        if not self.val_period:
            yield from self.without_effect("while val_period is 0", "stop_at_validation_metric")


class WatchdogSettings(Settings):
    timeout_s: PositiveFloat = 300.0
    """Report what the run is waiting for, once no group has finished and the policy has been idle for this long."""
    stall_action: Literal["warn", "abort"] = "warn"
    """`abort` also saves a checkpoint and ends the run. That may come before a rollout's own timeout and its retry."""
