"""Opens the engine on a run's vLLM servers, once they have proved to fit it."""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from ramet.engines.build import EngineSpec
from ramet.engines.vllm.broadcast import Broadcast
from ramet.engines.vllm.command import venv_of
from ramet.engines.vllm.engine import VllmEngine
from ramet.engines.vllm.ipc import Ipc
from ramet.engines.vllm.launch import NCCL_INTERFACE, Servers, gpu_shares
from ramet.engines.vllm.nccl import LIBRARY_VARIABLE
from ramet.engines.vllm.replica import TRAINED, Replica
from ramet.engines.vllm.transfer import Transfer
from ramet.engines.vllm.weight_check import PROBE, PROBE_TOKENS
from ramet.engines.vllm.weight_sync import WeightSync
from ramet.errors import ConfigError, LearnerLost, RequestFailed, RunError
from ramet.model.loading import declared_end_ids, load_config, load_skeleton
from ramet.model.lora import base_of
from ramet.model.mxfp4 import quantization_of
from ramet.model.routing import Experts, experts_of
from ramet.model.source import Gpu, WeightSource
from ramet.runtime.coroutines import all_of

logger = logging.getLogger(__name__)

_KEY = "policy.generation.vllm_cfg.weight_transfer"
_WITHOUT_RELOADING = "Train an adapter with policy.lora, or sample with policy.generation.backend=local"


class _FailedTrial(RunError):
    pass


async def open_engine(spec: EngineSpec, stack: AsyncExitStack) -> tuple[VllmEngine, Any]:
    """A failed transfer may leave a server hanging or half loaded, so the fallback starts new ones."""
    model = _served_model(spec)
    module = spec.trained.module if spec.trained else load_skeleton(spec.weights)
    if base_of(model):
        raise ConfigError(
            f"policy.model_name: vLLM cannot start on the adapter {model}. Merge it first, with `ramet export` for a "
            "run's checkpoint or with peft's merge_and_unload"
        )
    quantization = quantization_of(load_config(model))
    if quantization and spec.trained and not spec.model.lora:
        raise ConfigError(
            f"policy.model_name: vLLM would hold {model} in {quantization}, and could not take trained weights. "
            + _WITHOUT_RELOADING
        )
    shares = gpu_shares(spec)
    attempt = await stack.enter_async_context(AsyncExitStack())
    try:
        return await _open(spec, module, shares, _weight_transfer(spec, shares), attempt), module
    except _FailedTrial as error:
        if spec.generation.vllm_cfg.weight_transfer != "auto":
            raise RunError(f"{error}. With {_KEY}=auto, the run would go on through the disk") from error
        logger.warning("%s. The servers start again, and weights go through the disk.", error)
    await attempt.aclose()
    return await _open(spec, module, shares, "folder", stack), module


def _weight_transfer(spec: EngineSpec, shares: Sequence[Sequence[Gpu]]) -> str:
    """`auto` becomes the direct way that the servers' GPUs allow."""
    settings = spec.generation.vllm_cfg
    chosen = settings.weight_transfer
    if spec.trained is None or chosen == "folder":
        return "folder"
    learner = spec.trained.source.gpus
    if chosen == "auto" and (settings.urls or spec.model.lora or not learner):
        return "folder"
    if not learner:
        raise ConfigError(f"{_KEY}: is {chosen}, but the learner is not on a GPU")
    obstacles = {}
    if not all(share and set(share) <= set(learner) for share in shares):
        obstacles["ipc"] = "CUDA IPC needs servers that the run launches on the learner's own GPUs"
    if any(learner[0] in share for share in shares):
        both = f"both the learner and a server would be on GPU {learner[0].name}"
        obstacles["nccl"] = f"NCCL cannot send from a GPU to itself, and {both}"
    if chosen in obstacles:
        raise ConfigError(f"{_KEY}: {obstacles[chosen]}")
    if chosen == "auto":
        return next(way for way in ("ipc", "nccl", "folder") if way not in obstacles)
    return chosen


async def _open(
    spec: EngineSpec, module: Any, shares: Sequence[Sequence[Gpu]], weight_transfer: str, stack: AsyncExitStack
) -> VllmEngine:
    settings, length, model = spec.generation.vllm_cfg, spec.context_length, _served_model(spec)
    weight_sync = await _open_weight_sync(spec, spec.trained.source, weight_transfer, stack) if spec.trained else None
    gpus_free = None
    if weight_sync and spec.generation.colocated.enabled:
        gpus_free = asyncio.Event()
        gpus_free.set()
        await weight_sync.source.free_memory()
    if weight_sync and weight_sync.source.is_adapter:
        await weight_sync.inspect_adapter(load_skeleton(model))
    adapter = weight_sync.adapter if weight_sync else None
    replicas = await Servers(spec, shares, weight_transfer, adapter, gpus_free, stack).open(model)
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
    elif weight_sync and weight_sync.source.gpus and settings.weight_transfer != "folder":
        await _try_model(weight_sync, replicas, weight_transfer)
    experts = _replayed_experts(spec, module)
    for replica in replicas:
        replica.experts = experts
    end_ids = declared_end_ids(module, spec.tokenizer)
    return VllmEngine(replicas, end_ids, weight_sync, settings.server_timeout, gpus_free)


async def _try_model(weight_sync: WeightSync, replicas: Sequence[Replica], weight_transfer: str) -> None:
    try:
        await weight_sync.try_model(replicas)
    except LearnerLost:
        raise
    except (RequestFailed, RunError) as error:
        if weight_sync.transfer:
            raise _FailedTrial(f"Weights do not reach vLLM by {weight_transfer.upper()}: {error}") from error
        raise RunError(f"weights do not reach vLLM through the disk: {error}. {_WITHOUT_RELOADING}") from error
    logger.info("Weight sync has passed its trial, with weight_transfer: %s.", weight_transfer)


def _replayed_experts(spec: EngineSpec, module: Any) -> Experts | None:
    """Router replay must be asked for, since some servers that would otherwise run cannot start with it."""
    enabled = spec.model.router_replay.enabled
    experts = experts_of(module) if spec.trained else None
    if experts and enabled is None:
        logger.info("The learner chooses its own experts. With policy.router_replay.enabled=true it uses vLLM's.")
    return experts if enabled else None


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


async def _open_weight_sync(
    spec: EngineSpec, source: WeightSource, weight_transfer: str, stack: AsyncExitStack
) -> WeightSync:
    assert spec.run_dir is not None
    transfer = None
    if weight_transfer != "folder":
        transport = Ipc(source) if weight_transfer == "ipc" else _open_broadcast(spec, source, stack)
        transfer = Transfer(source, transport, await source.buckets())
    probe = spec.tokenizer.encode(PROBE)[: min(PROBE_TOKENS, spec.context_length - 1)]
    weight_sync = WeightSync(source, spec.run_dir / "sampler", probe, transfer)
    weight_sync.clear()
    stack.callback(weight_sync.clear)
    return weight_sync


def _open_broadcast(spec: EngineSpec, source: WeightSource, stack: AsyncExitStack) -> Broadcast:
    settings = spec.generation.vllm_cfg
    if not (settings.urls or spec.cluster.ray_address or NCCL_INTERFACE in os.environ):
        os.environ[NCCL_INTERFACE] = "lo"
        stack.callback(os.environ.pop, NCCL_INTERFACE)
    library = settings.variables.get(LIBRARY_VARIABLE) or os.environ.get(LIBRARY_VARIABLE)
    venv = None if settings.urls else settings.venv or venv_of(settings.package)
    broadcast = Broadcast(source, settings.server_timeout, library, venv)
    stack.push_async_callback(broadcast.close)
    return broadcast
