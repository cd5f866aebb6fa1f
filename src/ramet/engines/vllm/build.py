"""Opens the engine on a run's vLLM servers, once they have proved to fit it."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from ramet.engines.build import EngineSpec
from ramet.engines.vllm.broadcast import Broadcast
from ramet.engines.vllm.command import venv_of
from ramet.engines.vllm.engine import VllmEngine
from ramet.engines.vllm.launch import NCCL_INTERFACE, Servers
from ramet.engines.vllm.nccl import LIBRARY_VARIABLE
from ramet.engines.vllm.replica import TRAINED, Replica
from ramet.engines.vllm.weight_check import PROBE, PROBE_TOKENS
from ramet.engines.vllm.weight_sync import WeightSync
from ramet.errors import ConfigError, RequestFailed, RunError
from ramet.model.loading import declared_end_ids, load_skeleton
from ramet.model.lora import base_of
from ramet.model.source import WeightSource
from ramet.runtime.coroutines import all_of


async def open_engine(spec: EngineSpec, stack: AsyncExitStack) -> tuple[VllmEngine, Any]:
    settings, length = spec.generation.vllm_cfg, spec.context_length
    model, module = _served_model(spec), spec.trained.module if spec.trained else load_skeleton(spec.weights)
    weight_sync = _open_weight_sync(spec, spec.trained.source, stack) if spec.trained else None
    if base_of(model):
        raise ConfigError(
            f"policy.model_name: vLLM cannot start on the adapter {model}. Merge it first, with `ramet export` for a "
            "run's checkpoint or with peft's merge_and_unload"
        )
    gpus_free = None
    if weight_sync and spec.generation.colocated.enabled:
        gpus_free = asyncio.Event()
        gpus_free.set()
        await weight_sync.source.free_memory()
    if weight_sync and weight_sync.source.is_adapter:
        await weight_sync.inspect_adapter(load_skeleton(model))
    adapter = weight_sync.adapter if weight_sync else None
    replicas = await Servers(spec, adapter, gpus_free, stack).open(model)
    try:
        limits = await all_of(replica.wait_until_up(settings.server_timeout) for replica in replicas)
        if weight_sync is None and settings.urls:
            await _check_served(replicas, model)
    except (RequestFailed, RunError, LookupError) as error:
        raise ConfigError(f"policy.generation.vllm_cfg.urls: {error}") from error
    limit = min(limit or length for limit in limits)
    if limit < length:
        raise ConfigError(
            f"policy.max_total_sequence_length: is {length}, but a vLLM server's max_model_len is {limit}"
        )
    if weight_sync and adapter:
        await weight_sync.try_adapter(replicas)
    end_ids = declared_end_ids(module, spec.tokenizer)
    return VllmEngine(replicas, end_ids, weight_sync, settings.server_timeout, gpus_free), module


def _served_model(spec: EngineSpec) -> str:
    """What a server starts on. Weight sync follows, so a resumed run can do without its starting model."""
    start = Path(spec.model.model_name)
    is_gone = start.is_absolute() and not any(start.glob("*.safetensors"))
    return spec.weights if spec.trained is None or (is_gone and not spec.model.lora) else spec.model.model_name


async def _check_served(replicas: Sequence[Replica], model: str) -> None:
    for replica in replicas:
        if model not in (replica.started_on, str(Path(replica.started_on).resolve())):
            raise ConfigError(f"policy.model_name: is {model}, but {replica.name} was started on {replica.started_on}")
        if await replica.weight_version() == TRAINED:
            raise ConfigError(
                f"policy.model_name: is {model}, but {replica.name} holds the weights of a run that has trained on it. "
                "Restart it, or evaluate whatever it holds with backend: openai"
            )


def _open_weight_sync(spec: EngineSpec, source: WeightSource, stack: AsyncExitStack) -> WeightSync:
    assert spec.run_dir is not None
    settings, broadcast = spec.generation.vllm_cfg, None
    if settings.weight_transfer == "nccl":
        if not source.gpus:
            raise ConfigError("policy.generation.vllm_cfg.weight_transfer: is nccl, but the learner is not on a GPU")
        if not (settings.urls or spec.cluster.ray_address or NCCL_INTERFACE in os.environ):
            os.environ[NCCL_INTERFACE] = "lo"
            stack.callback(os.environ.pop, NCCL_INTERFACE)
        library = settings.variables.get(LIBRARY_VARIABLE) or os.environ.get(LIBRARY_VARIABLE)
        venv = None if settings.urls else settings.venv or venv_of(settings.package)
        broadcast = Broadcast(source, settings.server_timeout, library, venv)
        stack.push_async_callback(broadcast.close)
    probe = spec.tokenizer.encode(PROBE)[: min(PROBE_TOKENS, spec.context_length - 1)]
    weight_sync = WeightSync(source, spec.run_dir / "sampler", probe, broadcast)
    weight_sync.clear()
    stack.callback(weight_sync.clear)
    return weight_sync
