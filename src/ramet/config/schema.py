"""The whole config, put together from each component's settings."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, PositiveFloat, PrivateAttr

from ramet.config.variables import Reference
from ramet.data.settings import DataSettings
from ramet.envs.settings import EnvironmentSettings
from ramet.evaluation.settings import EvalSettings
from ramet.gateway.settings import GatewaySettings
from ramet.integrations.gym.settings import GymSettings, ShardsSettings
from ramet.integrations.nemo_rl import advice
from ramet.integrations.verifiers.settings import NamedVerifiers
from ramet.judges.settings import GroupJudgeSettings
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.settings import ModelSettings
from ramet.records import FORMAT_VERSION
from ramet.report.settings import LoggerSettings
from ramet.rewards.shaping.settings import ShapingSettings
from ramet.rollout.settings import FailureSettings, RolloutSettings
from ramet.runs.settings import CheckpointSettings
from ramet.runtime.ray.settings import ClusterSettings
from ramet.settings import AnyPath, Conflicts, Settings, within
from ramet.training.settings import GrpoSettings, WatchdogSettings

Mode = Literal["train", "eval", "rescore", "serve"]

NO_MODEL = "<none>"
"""Stands for the policy where a command needs none and the config names none."""
SHARDING = ShardsSettings
"""The further keys of `env.nemo_gym`, which are checked only when its shards are planned."""
NEMO_RL_ADVICE = advice
"""What to say of the keys and resolvers of a NeMo RL recipe that is given as a config."""


class Environments(Settings):
    """Every other key is the name of an environment."""

    model_config = ConfigDict(extra="allow")
    named_section: ClassVar[type[Settings] | None] = EnvironmentSettings
    __pydantic_extra__: dict[str, EnvironmentSettings]

    nemo_gym: GymSettings | None = None
    vf: NamedVerifiers = Field(default_factory=dict)
    """`verifiers` environments by name. A single one may stand here without a name, and takes its module's."""

    @property
    def named(self) -> dict[str, EnvironmentSettings]:
        return self.__pydantic_extra__

    def conflicts(self) -> Conflicts:
        if not self.named and not self.vf and self.nemo_gym is None:
            yield "", "needs at least one environment"
        for name, settings in self.named.items():
            if not self.is_on_a_shard(name):
                yield from within(name, settings.conflicts_outside_shards())
        for name in self.vf:
            if name in self.named or "/" in name:
                yield f"vf.{name}", "needs a name that no other environment has, without a slash"

    def is_on_a_shard(self, name: str) -> bool:
        """The shards are checked later, so they may have any form."""
        shards = getattr(self.nemo_gym, "shards", None)
        if not isinstance(shards, list):
            return False
        listed = [shard.get("environments") for shard in shards if isinstance(shard, dict)]
        return any(isinstance(names, list) and name in names for names in listed)


class PolicySettings(LearnerSettings, RolloutSettings, ModelSettings):
    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name or self.model_name

    def sharding_conflicts(self) -> Conflicts:
        sharding = self.dtensor_v2_cfg
        if sharding.context_parallel_size > 1 and not self.share_prefixes:
            yield "share_prefixes", "cannot be false with context parallelism, whose ranks split a prefix tree"
        if sharding.enabled and ":" in self.device:
            yield "device", f"cannot be {self.device} with a sharded learner, where each rank has a GPU of its own"


class Config(Settings):
    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    """The stamp on a run folder's copy of the config. There is no need to set it."""
    run_dir: AnyPath | None = None
    """The run folder. Training resumes if it holds a checkpoint. Null makes a new one under `runs/`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """Decides the order of the data and every rollout's random stream."""
    deterministic: bool | None = None
    """Form the engine's batches in an order that does not depend on timing. Null is true for synchronous
    training on a CPU."""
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
        """`loss_fn`, with the correction that off-policy training needs."""
        if self.loss_fn.use_importance_sampling_correction is not None:
            return self.loss_fn
        return self.loss_fn.model_copy(
            update={"use_importance_sampling_correction": self.grpo.max_trajectory_age_steps > 0}
        )

    @property
    def is_sft(self) -> bool:
        """Whether nothing is ever sampled."""
        env = self.env
        return not (env.vf or env.nemo_gym) and {settings.type for settings in env.named.values()} == {"sft"}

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
