"""The whole config, put together from each component's settings."""

from typing import Annotated, Literal

from pydantic import Field

from ramet.data.settings import DataSettings
from ramet.envs.settings import Environments
from ramet.evaluation.settings import EvalSettings
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.loop.settings import CheckpointSettings, GrpoSettings
from ramet.model.settings import ModelSettings
from ramet.records import FORMAT_VERSION
from ramet.rollout.settings import RolloutSettings
from ramet.settings import AnyPath, Conflicts, Settings

Mode = Literal["train", "eval", "rescore", "serve"]


NO_MODEL = "<none>"
"""Stands for the policy where a command needs none and the config names none."""


class GatewaySettings(Settings):
    host: str = "127.0.0.1"
    """Where agents that Ramet has not launched reach the gateway. Beyond loopback it demands `RAMET_TOKEN`."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Its port there. Null is a free one, and the log says which."""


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
    policy: PolicySettings = PolicySettings(model_name=NO_MODEL)
    data: DataSettings = DataSettings()
    env: Environments
    grpo: GrpoSettings = GrpoSettings()
    loss_fn: LossSettings = LossSettings()
    checkpointing: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    gateway: GatewaySettings = GatewaySettings()

    def conflicts(self) -> Conflicts:
        if self.env.nemo_gym is None:
            for key, sets in (("train", [self.data.train or []]), ("validation", self.data.validation.values())):
                if any(source.gym for sources in sets for source in sources):
                    yield f"data.{key}", "names a Gym dataset, but there is no env.nemo_gym"
        if self.loss_fn.use_kl_in_reward and self.grpo.adv_estimator.name != "reinforce_plus_plus":
            yield "loss_fn.use_kl_in_reward", "needs grpo.adv_estimator.name: reinforce_plus_plus"
        if self.deterministic is False and self.policy.changed("batch_wait_s"):
            yield "policy.batch_wait_s", "has no effect with deterministic: false"
        generation = self.policy.generation
        repeats = {
            "grpo.val_num_generations_per_prompt": self.grpo.val_num_generations_per_prompt,
            "eval.num_repeats": self.eval.num_repeats or 1,
        }
        for key, count in repeats.items():
            if generation.validation.temperature == 0 and count > 1:
                yield key, "is above 1, but greedy validation repeats one answer"
        if generation.backend == "openai":
            local = ("device", "precision", "share_prefixes", "max_total_sequence_length", "batch_wait_s")
            yield from ((f"policy.{key}", why) for key, why in self.policy.without_effect("on an endpoint", *local))
            for key, why in self.policy.tokenizer.without_effect(
                "on an endpoint", "name", "chat_template", "use_chat_template"
            ):
                yield f"policy.tokenizer.{key}", why

    def conflicts_for(self, mode: Mode) -> Conflicts:
        """What rules out this command, but not every one."""
        if self.data.train is None and (mode == "train" or (mode == "eval" and not self.data.validation)):
            yield "data.train", "is required"
        for name in (name for name, settings in self.env.named.items() if settings.server and mode == "serve"):
            yield f"env.{name}.server", "must be false here: `ramet serve` is that environment's server"
        if mode == "train":
            yield from self._training_conflicts()

    def _training_conflicts(self) -> Conflicts:
        policy, grpo = self.policy, self.grpo
        if policy.generation.backend == "openai":
            yield "policy.generation.backend", "is openai, but an endpoint's weights cannot be trained"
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
