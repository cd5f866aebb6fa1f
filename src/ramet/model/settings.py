from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from ramet.settings import FolderOrHubName, Settings

Device: TypeAlias = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]


class ModelSettings(Settings):
    model_name: FolderOrHubName
    """A model folder, or a model's name on the Hugging Face Hub."""
    device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in; `auto` is float32 on a CPU and bfloat16 on a GPU. Updates are always in float32."""
    share_prefixes: bool = True
    """Sample and train on a prefix tree. Without it, every sequence gets plain passes of its own."""
