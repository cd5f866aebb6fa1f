from typing import Annotated, Literal, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt

from ramet.settings import FolderOrHubName, Settings

Device: TypeAlias = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]


class LoraSettings(Settings):
    dim: PositiveInt = 16
    """The adapter's rank."""
    alpha: PositiveFloat = 32.0
    """The adapter's output is scaled by `alpha / dim`."""
    target_modules: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the layers to adapt, such as `q_proj`. Null takes every linear layer but the output head.
    A vision tower is never adapted."""


class ModelSettings(Settings):
    model_name: FolderOrHubName
    """A model's or an adapter's folder, or a model's name on the Hugging Face Hub."""
    device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype. `auto` is float32 on a CPU and bfloat16 on a GPU. Master weights are always float32."""
    share_prefixes: bool = True
    """Sample and train on a prefix tree, so that shared tokens are computed once. If false, every sequence gets its own
    forward and backward pass."""
    lora: LoraSettings | None = None
    """Train a LoRA adapter in place of the full weights. `{}` takes the defaults."""
