"""Opens the engine that `policy.generation.backend` names, by its line in `BACKENDS`."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ramet.engines.base import Engine
from ramet.engines.settings import BACKENDS, GenerationSettings
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings
from ramet.model.source import WeightSender, WeightSource
from ramet.runtime.ray.settings import ClusterSettings


@dataclass(frozen=True, slots=True)
class TrainedWeights:
    """The learner's weights, in the forms in which an engine may take them."""

    source: WeightSource
    sender: WeightSender
    shared: Policy | None
    """If the engine may sample from them in place."""
    module: Any
    """For its configs. It may have no weights."""
    precision: str
    max_staleness: int


@dataclass(frozen=True, slots=True)
class EngineSpec:
    """All that an engine is built from."""

    model: ModelSettings
    generation: GenerationSettings
    cluster: ClusterSettings
    run_dir: Path | None
    weights: str
    """The model or the checkpoint to start on."""
    tokenizer: Any
    tokenizer_name: str | None
    """If it is not the model's own."""
    context_length: int
    memory: int | None
    """The bytes of GPU memory that a local engine may take beside its weights."""
    trained: TrainedWeights | None = None


async def open_engine(spec: EngineSpec, stack: AsyncExitStack) -> tuple[Engine, Any]:
    """The engine, and its model as a `transformers` module, which may have no weights."""
    backend = import_module(f"{BACKENDS[spec.generation.backend].package}.build")
    engine, module = await backend.open_engine(spec, stack)
    return engine, module
