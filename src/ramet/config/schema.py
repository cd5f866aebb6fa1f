"""The whole config, put together from each component's settings."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PrivateAttr

from ramet.config.references import Reference
from ramet.data.settings import DataSettings
from ramet.envs.settings import ONE_SOURCE, Environments
from ramet.evaluation.settings import EvalSettings
from ramet.judges.settings import GroupJudgeSettings
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.settings import ModelSettings
from ramet.records import FORMAT_VERSION
from ramet.report.settings import LoggerSettings
from ramet.rewards.shaping.settings import ShapingSettings
from ramet.rollout.settings import FailureSettings, RolloutSettings
from ramet.runtime.ray.settings import ClusterSettings
from ramet.settings import AnyPath, Conflicts, Settings
from ramet.training.settings import CheckpointSettings, GrpoSettings, WatchdogSettings

Mode = Literal["train", "eval", "rescore", "serve"]


NO_MODEL = "<none>"
"""Stands for the policy where a command needs none and the config names none."""


class GatewaySettings(Settings):
    host: str = "127.0.0.1"
    """Where agents that Ramet has not launched reach the gateway. Beyond loopback it demands `RAMET_TOKEN`."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Its port there. Null is a free one, and the log says which."""


class PolicySettings(LearnerSettings, RolloutSettings, ModelSettings):
    def sharding_conflicts(self) -> Conflicts:
        sharding = self.dtensor_v2_cfg
        if sharding.enabled and not self.share_prefixes:
            yield "share_prefixes", "cannot be false with a sharded learner, whose ranks each make one pass at a time"
        if sharding.enabled and ":" in self.device:
            yield "device", f"cannot be {self.device} with a sharded learner, where each rank has a GPU of its own"
        for key in sharding.changed("tensor_parallel_size", "expert_parallel_size") if self.lora else ():
            yield f"dtensor_v2_cfg.{key}", "must be 1 with LoRA, as the model's plans do not know its adapters"


class Config(Settings):
    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    """The stamp on a run folder's copy of the config. There is no need to set it."""
    run_dir: AnyPath | None = None
    """The run folder. Training resumes if it holds a checkpoint. Null makes a new one under `runs/`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """Decides the order of the data and every rollout's random stream."""
    deterministic: bool | None = None
    """Form the engine's batches in an order that does not depend on timing. Null is true on a CPU, without a lag."""
    max_saved_rollouts_gib: PositiveFloat | None = 20.0
    """Once a training run's `rollouts/` is larger, its oldest files are deleted. Null keeps all."""
    policy: PolicySettings = PolicySettings(model_name=NO_MODEL)
    data: DataSettings = DataSettings()
    env: Environments
    judges: dict[str, GroupJudgeSettings] = Field(default_factory=dict)
    shaping: ShapingSettings = ShapingSettings()
    rollout_failure: FailureSettings = FailureSettings()
    stall_watchdog: WatchdogSettings = WatchdogSettings()
    grpo: GrpoSettings = GrpoSettings()
    loss_fn: LossSettings = LossSettings()
    checkpointing: CheckpointSettings = CheckpointSettings()
    logger: LoggerSettings = LoggerSettings()
    eval: EvalSettings = EvalSettings()
    gateway: GatewaySettings = GatewaySettings()
    cluster: ClusterSettings = ClusterSettings()
    _references: tuple[Reference, ...] = PrivateAttr(())

    @property
    def references(self) -> tuple[Reference, ...]:
        """The values that came from environment variables."""
        return self._references

    def with_references(self, references: tuple[Reference, ...]) -> Self:
        copy = self.model_copy()
        copy._references = references
        return copy

    @property
    def loss(self) -> LossSettings:
        """`loss_fn`, with the correction that a lag needs."""
        if self.loss_fn.use_importance_sampling_correction is not None:
            return self.loss_fn
        return self.loss_fn.model_copy(
            update={"use_importance_sampling_correction": self.grpo.max_trajectory_age_steps > 0}
        )

    @property
    def shares_weights(self) -> bool:
        """Whether the engine samples from the learner's own weights, and so never runs beside it."""
        generation = self.policy.generation
        is_apart = self.policy.dtensor_v2_cfg.enabled or generation.device or generation.own_process
        return generation.backend == "local" and not is_apart and not self.grpo.max_trajectory_age_steps

    @property
    def takes_vf_data(self) -> bool:
        """Whether the data is still to be filled in from the `verifiers` environments."""
        return bool(self.env.vf) and self.data.train is None

    def conflicts(self) -> Conflicts:
        for key, sets in (("train", [self.data.train or []]), ("validation", self.data.validation.values())):
            for source in (source for sources in sets for source in sources):
                if source.gym and self.env.nemo_gym is None:
                    yield f"data.{key}", "names a Gym dataset, but there is no env.nemo_gym"
                if source.vf and source.vf.partition("/")[0] not in self.env.vf:
                    yield f"data.{key}", f"names the rows of {source.vf!r}, but env.vf has {list(self.env.vf)}"
        yield from self._scoring_conflicts()
        if self.loss_fn.truncated_importance_sampling_type and not self.loss.use_importance_sampling_correction:
            yield "loss_fn.truncated_importance_sampling_type", "needs use_importance_sampling_correction: true"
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
        if generation.backend == "vllm_http" and self.deterministic:
            yield "deterministic", "cannot be true with vLLM, which forms its own batches"
        if generation.backend == "vllm_http" and self.policy.changed("batch_wait_s"):
            yield "policy.batch_wait_s", "has no effect with vLLM"
        if generation.backend == "openai":
            local = ("device", "precision", "share_prefixes", "max_total_sequence_length", "batch_wait_s", "lora")
            yield from ((f"policy.{key}", why) for key, why in self.policy.without_effect("on an endpoint", *local))
            unused = ["use_chat_template", "tools_as_text"]
            for key, why in self.policy.tokenizer.without_effect("on an endpoint", *unused):
                yield f"policy.tokenizer.{key}", why

    def _scoring_conflicts(self) -> Conflicts:
        for name, settings in self.env.named.items():
            names = {name: name, f"{name}_simple_agent": name}
            if not settings.gives_reward and not any(judge.judges(name, names) for judge in self.judges.values()):
                yield f"env.{name}", ONE_SOURCE
        gym_keys = self.env.nemo_gym.model_extra or {} if self.env.nemo_gym else {}
        for key in gym_keys.keys() & ShapingSettings.model_fields.keys():
            yield f"env.nemo_gym.{key}", f"belongs under shaping.{key}, where it holds for every environment"
        if self.policy.model_name == NO_MODEL:
            for name in (name for name, judge in self.judges.items() if judge.is_policy):
                yield f"judges.{name}.model", "is policy, but there is no policy.model_name"
            if self.shaping.needs_tokenizer and self.policy.tokenizer.name is None:
                yield "shaping", "needs a tokenizer for its rules on tags or lengths, so set policy.model_name"

    def conflicts_for(self, mode: Mode) -> Conflicts:
        """What rules out this command, but not every one."""
        needs_train = mode == "train" or (mode == "eval" and not self.data.validation)
        if needs_train and self.data.train is None and not self.takes_vf_data:
            yield "data.train", "is required"
        if mode == "serve" and self.env.nemo_gym and (self.env.nemo_gym.model_extra or {}).get("shards"):
            yield "env.nemo_gym.shards", "cannot be served, as they start for one run"
        if mode == "serve" and self.policy.generation.backend == "vllm_http":
            yield (
                "policy.generation.backend",
                "is vllm_http, which serves itself; here, give its URL with backend: openai",
            )
        if mode == "serve" and self.env.vf:
            yield "env.vf", "cannot be served as Gym servers, since such an environment plays its episodes itself"
        for name in (name for name, settings in self.env.named.items() if settings.server and mode == "serve"):
            yield f"env.{name}.server", "must be false here: `ramet serve` is that environment's server"
        for name, judge in self.judges.items():
            for key, count in self._group_sizes(mode, judge):
                if judge.comparison_strategy == "neighbours" and count % 2:
                    yield key, f"is odd, but the judge {name} pairs neighbours"
                elif count < 2:
                    yield key, f"is 1, but the judge {name} compares a prompt's rollouts with each other"
        if not (self.policy.generation.vllm_cfg.ray_serve or (mode == "train" and self.policy.dtensor_v2_cfg.enabled)):
            for key, why in self.cluster.without_effect("without Ray Serve or a sharded learner", "ray_address"):
                yield f"cluster.{key}", why
        if mode in ("train", "eval"):
            yield from ((f"logger.{key}", why) for key, why in self.logger.missing_extras())
        if mode == "train":
            yield from self._training_conflicts()

    def _group_sizes(self, mode: Mode, judge: GroupJudgeSettings) -> Iterator[tuple[str, int]]:
        """The sizes of the groups that the judge will be given, with their keys."""
        if mode in ("train", "serve"):
            yield "grpo.num_generations_per_prompt", self.grpo.num_generations_per_prompt
        if judge.validation == "group" and mode == "eval" and self.eval.num_repeats:
            yield "eval.num_repeats", self.eval.num_repeats
        elif judge.validation == "group" and (mode == "eval" or (mode == "train" and self.data.validates)):
            yield "grpo.val_num_generations_per_prompt", self.grpo.val_num_generations_per_prompt

    def _training_conflicts(self) -> Conflicts:
        policy, grpo = self.policy, self.grpo
        if policy.generation.backend == "openai":
            yield "policy.generation.backend", "is openai, but an endpoint's weights cannot be trained"
            if policy.changed("dtensor_v2_cfg"):
                yield "policy.dtensor_v2_cfg", "has no effect on an endpoint"
        yield from ((f"policy.{key}", why) for key, why in policy.sharding_conflicts())
        if policy.generation.colocated.enabled and grpo.max_trajectory_age_steps:
            yield "policy.generation.colocated.enabled", "cannot be true with a lag, which samples while it learns"
        if policy.lora and policy.generation.vllm_cfg.weight_transfer == "nccl":
            yield "policy.generation.vllm_cfg.weight_transfer", "cannot be nccl with LoRA, whose adapters are files"
        if policy.generation.temperature == 0:
            yield "policy.generation.temperature", "is 0, so all rollouts of a prompt would be the same"
        if grpo.max_trajectory_age_steps and self.deterministic:
            yield "deterministic", "cannot be true with a lag, where timing decides which weights sample a token"
        if grpo.max_trajectory_age_steps and not self.loss.use_importance_sampling_correction:
            yield "loss_fn.use_importance_sampling_correction", "cannot be false with a lag"
        if grpo.max_trajectory_age_steps and policy.changed("batch_wait_s"):
            yield "policy.batch_wait_s", "has no effect with a lag"
        rollouts = grpo.num_prompts_per_step * grpo.num_generations_per_prompt
        per_update = policy.train_global_batch_size or rollouts
        if per_update > rollouts:
            yield "policy.train_global_batch_size", f"is more than the {rollouts} rollouts of a step"
        if self.loss_fn.force_on_policy_ratio and (per_update < rollouts or policy.passes_per_batch > 1):
            yield "loss_fn.force_on_policy_ratio", "is wrong with more than one update for each step"
        if not self.data.validates and not self.takes_vf_data:
            for name in grpo.changed("val_at_start", "val_at_end", "val_period", "stop_at_validation_metric"):
                if getattr(grpo, name):
                    yield f"grpo.{name}", "has no effect without data.validation"
            if self.checkpointing.changed("metric_name") and str(self.checkpointing.metric_name).startswith("val:"):
                yield "checkpointing.metric_name", "has no effect without data.validation"
