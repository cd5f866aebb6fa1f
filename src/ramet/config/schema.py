"""The whole config, put together from each component's settings."""

from typing import Annotated, Literal

from pydantic import Field

from ramet.data.settings import DataSettings
from ramet.envs.settings import EnvironmentSettings
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.loop.settings import CheckpointSettings, GrpoSettings
from ramet.model.settings import ModelSettings
from ramet.records import FORMAT_VERSION
from ramet.rollout.settings import RolloutSettings
from ramet.settings import AnyPath, Conflicts, Settings

Mode = Literal["train", "eval"]

_RESERVED_ENVIRONMENTS = {"nemo_gym": "NeMo Gym", "vf": "verifiers"}


class PolicySettings(LearnerSettings, RolloutSettings, ModelSettings):
    pass


class Config(Settings):
    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    """The stamp on a run folder's copy of the config. There is no need to set it."""
    run_dir: AnyPath | None = None
    """The run folder. Training resumes if it holds a checkpoint. Null makes a new one under `runs/`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """Decides the order of the data and every rollout's random stream."""
    deterministic: bool | None = None
    """Form the engine's batches in an order that does not depend on timing. Null is true on a CPU."""
    policy: PolicySettings
    data: DataSettings
    env: Annotated[dict[str, EnvironmentSettings], Field(min_length=1)]
    """The environments, by name."""
    grpo: GrpoSettings = GrpoSettings()
    loss_fn: LossSettings = LossSettings()
    checkpointing: CheckpointSettings = CheckpointSettings()

    def conflicts(self) -> Conflicts:
        for name in self.env.keys() & _RESERVED_ENVIRONMENTS.keys():
            yield f"env.{name}", f"is reserved for {_RESERVED_ENVIRONMENTS[name]} environments, which are not supported"
        for key, sets in (("train", [self.data.train or []]), ("validation", self.data.validation.values())):
            for name in {source.env for sources in sets for source in sources if source.env} - self.env.keys():
                yield f"data.{key}", f"a source names the environment {name!r}, and the config has {list(self.env)}"
        if self.loss_fn.use_kl_in_reward and self.grpo.adv_estimator.name != "reinforce_plus_plus":
            yield "loss_fn.use_kl_in_reward", "needs grpo.adv_estimator.name: reinforce_plus_plus"
        if self.deterministic is False and self.policy.changed("batch_wait_s"):
            yield "policy.batch_wait_s", "has no effect with deterministic: false"
        generation = self.policy.generation
        if generation.validation.temperature == 0 and self.grpo.val_num_generations_per_prompt > 1:
            yield "grpo.val_num_generations_per_prompt", "is above 1, but greedy validation repeats one answer"

    def training_conflicts(self) -> Conflicts:
        """What rules out training, but not evaluation."""
        policy, grpo = self.policy, self.grpo
        if self.data.train is None and self.data.validation:
            yield "data.train", "is required for training"
        if policy.generation.temperature == 0:
            yield "policy.generation.temperature", "is 0, so all rollouts of a prompt would be the same"
        rollouts = grpo.num_prompts_per_step * grpo.num_generations_per_prompt
        per_update = policy.train_global_batch_size or rollouts
        if per_update > rollouts:
            yield "policy.train_global_batch_size", f"is more than the {rollouts} rollouts of a step"
        if self.loss_fn.force_on_policy_ratio and (per_update < rollouts or policy.passes_per_batch > 1):
            yield "loss_fn.force_on_policy_ratio", "is wrong with more than one update for each step"
        if not self.data.validation:
            for name in grpo.changed("val_at_start", "val_at_end", "val_period", "stop_at_validation_metric"):
                if getattr(grpo, name):
                    yield f"grpo.{name}", "has no effect without data.validation"
            if self.checkpointing.changed("metric_name") and str(self.checkpointing.metric_name).startswith("val:"):
                yield "checkpointing.metric_name", "has no effect without data.validation"
