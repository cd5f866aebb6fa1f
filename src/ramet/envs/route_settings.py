from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from ramet.errors import BadInput, describe
from ramet.model.settings import Device, ModelSettings
from ramet.records import Row
from ramet.settings import Conflicts, Keywords, Settings, Url, folder_or_hub_name, unanchored


class TeacherSettings(Settings):
    base_url: Url | None = None
    """A running vLLM server that has the teacher. Null loads it in the run's own process."""
    model_name: str
    """The teacher for [on-policy distillation](distillation.md), or with `base_url` its name there. It must have the
    policy's tokenizer."""
    api_key: str | None = None
    """The bearer token of that server."""
    device: Device | None = None
    """Null takes `policy.device`."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """As `policy.precision`."""
    weight: PositiveFloat = 1.0
    """The factor of its term in the advantage, or with `top_k` in the loss."""
    replaces_reward: bool = False
    """Learn from the teacher alone. The environment's reward is still reported, and validated."""
    system_prompt: str | None = None
    """Text that only the teacher sees, at the start of the system message. `{name}` stands for a field of the row.
    Double every other brace."""
    top_k: PositiveInt | None = None
    """Minimise the KL over this many of the teacher's top tokens, with all others as one. Null uses only the sampled
    token, whose advantage is the teacher's log-probability minus the student's."""
    kl_type: Literal["forward", "reverse", "mixed"] = "forward"
    """The direction of that KL. `forward` is the expectation under the teacher."""
    mixed_kl_weight: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The forward KL's share of `mixed`."""

    @field_validator("model_name", mode="before")
    @classmethod
    def _located(cls, name: object, info: ValidationInfo) -> object:
        return unanchored(name) if info.data.get("base_url", True) else folder_or_hub_name(name)

    @property
    def forward_share(self) -> float:
        return {"forward": 1.0, "reverse": 0.0, "mixed": self.mixed_kl_weight}[self.kl_type]

    def placed(self, policy: ModelSettings) -> tuple[str, str, str]:
        """The model, its device and its precision. Local teachers that agree on these are loaded once."""
        return self.model_name, self.device or policy.device, self.precision

    def system_prompt_for(self, row: Row) -> str:
        fields = {name: value for name, value in row.items() if value is not None}
        try:
            return (self.system_prompt or "").format_map(fields)
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            rule = "write {name} for a field of the row, and double every other brace"
            raise BadInput(f"teacher.system_prompt cannot be filled in ({describe(error)}); {rule}") from error

    def conflicts(self) -> Conflicts:
        if self.base_url:
            yield from self.without_effect("with base_url", "device", "precision")
            yield from ((key, "needs a local teacher, without base_url") for key in self.changed("top_k"))
        else:
            yield from self.without_effect("without base_url", "api_key")
        if self.top_k is None:
            yield from self.without_effect("without top_k", "kl_type")
        if self.kl_type != "mixed":
            yield from self.without_effect("unless kl_type is mixed", "mixed_kl_weight")


class RouteSettings(Settings):
    max_total_sequence_length: PositiveInt | None = None
    """Overrides `policy.max_total_sequence_length` in this environment."""
    max_rollout_turns: PositiveInt | None = None
    """Overrides `grpo.max_rollout_turns` in this environment."""
    chat_template_kwargs: Keywords = Field(default_factory=dict)
    """Merged over `policy.tokenizer.chat_template_kwargs` in this environment."""
    use_chat_template: bool | None = None
    """Overrides `policy.tokenizer.use_chat_template` in this environment."""
    parse_reasoning: bool | None = None
    """Overrides `policy.generation.parse_reasoning` in this environment."""
    timeout_s: PositiveFloat = 600.0
    """A rollout fails if the environment spends this long on it after its last model call, playing or scoring it."""
    group_timeout_s: PositiveFloat | None = None
    """The same timeout for a whole group, including its group reward. Null means twice `timeout_s`."""
    on_error: FiniteFloat | Literal["unscored"] | None = None
    """The reward for an answer on which the reward code raises, hangs or crashes, or `unscored` to leave it out. Null
    leaves it out too, but [stops the run](faults.md#a-reward-that-raises) if that affects over 2% of the rollouts."""
    max_concurrency: PositiveInt | None = None
    """The maximum number of concurrent episodes for an agent or a server. Null means 256, or 16 for an agent program.
    A low limit on open files lowers it."""
    teacher: TeacherSettings | None = None

    def parses_reasoning(self, default: bool) -> bool:
        return default if self.parse_reasoning is None else self.parse_reasoning
