from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ramet.settings import FolderOrHubName, Settings

Device: TypeAlias = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]

_PEFT_HINTS = {
    "r": "PEFT's r is dim here",
    "lora_alpha": "PEFT's lora_alpha is alpha here",
    "lora_dropout": "leave out lora_dropout, since dropout is always off",
    "task_type": "leave out task_type, which is always CAUSAL_LM",
    "bias": "leave out bias, since biases are never trained",
}


class LoraSettings(Settings):
    dim: PositiveInt = 16
    """The adapter's rank."""
    alpha: PositiveFloat = 32.0
    """The adapter's output is scaled by `alpha / dim`."""
    target_modules: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the layers to adapt, such as `q_proj`. Null takes every linear layer but the output head.
    A vision tower is never adapted, nor is the output layer of a Mamba mixer."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_peft_names(cls, values: Any) -> Any:
        if isinstance(values, dict):
            hints = [hint for name, hint in _PEFT_HINTS.items() if name in values]
            if values.get("target_modules") in ("all-linear", ["all-linear"]):
                hints.append("leave out target_modules, since all-linear is the default")
            if hints:
                raise ValueError("; ".join(hints))
        return values


class RouterReplaySettings(Settings):
    enabled: bool | None = None
    """In a mixture of experts, the learner [uses the experts that the sampler chose](router-replay.md). Null does so
    with the local engine, if the model's routers allow it."""


class ModelSettings(Settings):
    model_name: FolderOrHubName
    """A model's or an adapter's folder, or a model's name on the Hugging Face Hub."""
    device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype. `auto` is float32 on a CPU and bfloat16 on a GPU. Master weights are always float32."""
    share_prefixes: bool = True
    """Sample and train on a prefix tree, so that shared tokens are computed once. If false, sequences are batched
    but each is computed whole."""
    lora: LoraSettings | None = None
    """Train a LoRA adapter in place of the full weights. `{}` takes the defaults."""
    router_replay: RouterReplaySettings = RouterReplaySettings()


class RewardModelSettings(Settings):
    model_name: FolderOrHubName
    """A sequence classifier with one label: its folder, or its name on the Hugging Face Hub."""
    device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is float32 on a CPU and bfloat16 on a GPU."""
    max_batch_tokens: PositiveInt = 8192
    """The most tokens in one forward pass, with the padding. A longer conversation goes alone."""
    weight: float = 1.0
    """Multiplies its score."""

    @property
    def unweighted(self) -> Self:
        """Equal for all that share one copy of the model."""
        return self.model_copy(update={"weight": 1.0})
