import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from ramet.rewards.settings import AdvantageSettings
from ramet.settings import Conflicts, Settings

MetricName = Annotated[str, Field(pattern=r"^(val|train):.+")]


class GrpoSettings(AdvantageSettings):
    num_prompts_per_step: PositiveInt = 32
    """The prompts of one step."""
    num_generations_per_prompt: PositiveInt = 16
    """The rollouts of one prompt."""
    max_num_steps: PositiveInt = 1_000_000
    """The run ends after this many steps, or with the data if that comes first."""
    max_num_epochs: PositiveInt | None = 1
    """How many times the data is gone through. Null repeats it until `max_num_steps`."""
    max_rollout_turns: PositiveInt = 32
    """The most model calls in one episode."""
    max_trajectory_age_steps: NonNegativeInt = 0
    """How many steps a rollout may lag behind the weights that train on it. Above 0, sampling goes on while the
    learner trains, on a copy of the weights."""
    straggler_factor: Annotated[float, Field(ge=1)] | None = 2.0
    """With a lag, a group that a step would have to wait for is started afresh for a later one, once, if it has taken
    this many times as long as nine in ten of its environment's groups. Null always waits."""
    overlong_filtering: bool = False
    """Keep truncated rollouts out of the loss. Their rewards still count in the baseline."""
    seq_logprob_error_threshold: Annotated[float, Field(gt=1)] | None = None
    """Keep a rollout out of the loss if its own `token_mult_prob_error` is above this. Costs a forward pass."""
    use_dynamic_sampling: bool = False
    """Replace the groups whose rewards are all equal before `shaping.reward_shaping`, by drawing more prompts."""
    dynamic_sampling_max_gen_batches: PositiveInt = 10
    """The most rounds of drawing in one step. The step then trains on what it has; with nothing, the run fails."""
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
    """The validation prompts that run at once."""
    val_num_generations_per_prompt: PositiveInt = 1
    """The rollouts of one validation prompt, which is the highest k of pass@k."""
    stop_at_validation_metric: str | None = None
    """End the run once this validation metric, such as `reward`, reaches the threshold."""
    stop_at_validation_threshold: float | None = None
    """That threshold."""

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
        value, threshold = validation.get(self.stop_at_validation_metric or ""), self.stop_at_validation_threshold
        return step >= self.max_num_steps or (value is not None and threshold is not None and value >= threshold)

    def conflicts(self) -> Conflicts:
        yield from super().conflicts()
        if self.max_trajectory_age_steps:
            yield from self.without_effect("with a lag, where prompts are replaced one by one", "batch_multiplier")
        else:
            yield from self.without_effect("without a lag", "straggler_factor")
        if self.num_generations_per_prompt < 2 and (self.adv_estimator.minus_baseline or self.use_dynamic_sampling):
            yield "num_generations_per_prompt", "must be at least 2, since a rollout is compared with its siblings"
        if not self.use_dynamic_sampling:
            keys = ("dynamic_sampling_max_gen_batches", "batch_multiplier")
            yield from self.without_effect("without use_dynamic_sampling", *keys)
        if (self.stop_at_validation_metric is None) != (self.stop_at_validation_threshold is None):
            yield "stop_at_validation_metric", "and stop_at_validation_threshold must be set together"
        if not self.val_period:
            yield from self.without_effect("while val_period is 0", "stop_at_validation_metric")


def _duration(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(\d+:){2,3}\d+", value):
        raise ValueError(f'should look like "DD:HH:MM:SS", in quotes, not {value!r}')
    return str(value)


class CheckpointSettings(Settings):
    enabled: bool = True
    """Write checkpoints. Without them, the trained weights are lost when the run ends."""
    save_period: PositiveInt = 10
    """Save every this many steps, and after the last."""
    keep_top_k: PositiveInt | None = 3
    """Keep the best this many checkpoints, and the latest. Null keeps all."""
    metric_name: MetricName | None = "val:reward"
    """What makes a checkpoint the best: `val:` or `train:` and a metric's name. Checkpoints without that metric rank
    last, and ties go to the newer. Null ranks by age alone."""
    higher_is_better: bool = True
    """The direction of that metric."""
    save_optimizer: bool = True
    """Save the optimiser's state, which is twice the size of the model. Without it, a resumed optimiser starts anew."""
    checkpoint_must_save_by: Annotated[str, BeforeValidator(_duration)] | None = None
    """Save and stop by this long after the command's start, as `"DD:HH:MM:SS"` or `"HH:MM:SS"`."""

    @property
    def budget_s(self) -> int | None:
        if self.checkpoint_must_save_by is None:
            return None
        parts = map(int, reversed(self.checkpoint_must_save_by.split(":")))
        return sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))

    def conflicts(self) -> Conflicts:
        if not self.enabled:
            yield from self.without_effect("while checkpoints are off", "checkpoint_must_save_by")


class WatchdogSettings(Settings):
    timeout_s: PositiveFloat = 300.0
    """Once no group has finished and the policy has been idle for this long, say what is being waited for."""
    stall_action: Literal["warn", "abort"] = "warn"
    """`abort` also ends the run, after a checkpoint. It may come before a rollout's deadline and its retry."""
