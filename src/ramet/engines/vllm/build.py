"""Attaches to a run's vLLM servers, or launches them."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ramet.config.schema import Config
from ramet.engines.settings import GenerationSettings
from ramet.engines.vllm.broadcast import Broadcast
from ramet.engines.vllm.command import venv_of
from ramet.engines.vllm.engine import VllmEngine
from ramet.engines.vllm.launch import NCCL_INTERFACE, Launch
from ramet.engines.vllm.nccl import LIBRARY_VARIABLE
from ramet.engines.vllm.replica import TRAINED, Replica
from ramet.engines.vllm.weight_check import PROBE, PROBE_TOKENS
from ramet.engines.vllm.weight_sync import WeightSync
from ramet.errors import ConfigError, RequestFailed, RunError
from ramet.model.loading import load_skeleton
from ramet.model.lora import base_of
from ramet.model.source import WeightSource
from ramet.runtime.coroutines import all_of
from ramet.runtime.http.client import Client

logger = logging.getLogger(__name__)


async def open_engine(
    config: Config,
    model: str,
    length: int,
    end_ids: frozenset[int],
    weight_sync: WeightSync | None,
    stack: AsyncExitStack,
) -> VllmEngine:
    """`model` is what launched servers start on, and `length` the longest sequence."""
    generation, settings = config.policy.generation, config.policy.generation.vllm_cfg
    if base_of(model):
        raise ConfigError(
            f"policy.model_name: vLLM cannot start on the adapter {model}. Merge it first, with `ramet export` for a "
            "run's checkpoint or with peft's merge_and_unload"
        )
    source, gpus_free = weight_sync.source if weight_sync else None, None
    if source and generation.colocated.enabled:
        (gpus_free := asyncio.Event()).set()
        await source.free_memory()
    if weight_sync:
        weight_sync.fit_probe(length)
    if weight_sync and weight_sync.source.is_adapter:
        await weight_sync.inspect_adapter(load_skeleton(model))
    adapter = weight_sync.adapter if weight_sync else None
    connect = partial(_connect, generation, stack)
    replicas = [
        connect(number, url.removesuffix("/v1"), generation.api_key, lambda: 0)
        for number, url in enumerate(settings.urls)
    ]
    replicas = replicas or await Launch(config, source, adapter, gpus_free, connect).replicas(model, length, stack)
    try:
        limits = await all_of(replica.wait_until_up(settings.server_timeout) for replica in replicas)
    except (RequestFailed, RunError, LookupError) as error:
        raise ConfigError(f"policy.generation.vllm_cfg.urls: {error}") from error
    if (limit := min(limit or length for limit in limits)) < length:
        raise ConfigError(
            f"policy.max_total_sequence_length: is {length}, but a vLLM server's max_model_len is {limit}"
        )
    if weight_sync is None and settings.urls:
        await _check_served(replicas, model)
    if weight_sync and adapter:
        await weight_sync.try_adapter(replicas)
    return VllmEngine(replicas, end_ids, weight_sync, settings.server_timeout, gpus_free)


def _connect(
    generation: GenerationSettings,
    stack: AsyncExitStack,
    number: int,
    url: str,
    token: str | None,
    deaths: Callable[[], int],
) -> Replica:
    where = "on Ray Serve" if generation.vllm_cfg.ray_serve else f"at {url}"
    connect = partial(Client, url, f"the vLLM server {number} {where}", token=token)
    sampling = connect(connections=generation.max_connections, timeout_s=None)
    # Of its own, or an update would queue behind the requests that it has paused.
    control = connect(timeout_s=generation.vllm_cfg.server_timeout)
    for client in (sampling, control):
        stack.push_async_callback(client.close)
    return Replica(sampling, control, deaths, generation.request_timeout_s)


async def _check_served(replicas: Sequence[Replica], model: str) -> None:
    for replica in replicas:
        if model not in (replica.started_on, str(Path(replica.started_on).resolve())):
            raise ConfigError(f"policy.model_name: is {model}, but {replica.name} was started on {replica.started_on}")
        if await replica.weight_version() == TRAINED:
            raise ConfigError(
                f"policy.model_name: is {model}, but {replica.name} holds the weights of a run that has trained on it. "
                "Restart it, or evaluate whatever it holds with backend: openai"
            )


def open_weight_sync(config: Config, source: WeightSource, tokenizer: Any, stack: AsyncExitStack) -> WeightSync:
    assert config.run_dir is not None
    settings, broadcast = config.policy.generation.vllm_cfg, None
    if settings.weight_transfer == "nccl":
        if not source.gpus:
            raise ConfigError("policy.generation.vllm_cfg.weight_transfer: is nccl, but the learner is not on a GPU")
        if not (settings.urls or config.cluster.ray_address or NCCL_INTERFACE in os.environ):
            os.environ[NCCL_INTERFACE] = "lo"
            stack.callback(os.environ.pop, NCCL_INTERFACE)
        library = settings.variables.get(LIBRARY_VARIABLE) or os.environ.get(LIBRARY_VARIABLE)
        venv = None if settings.urls else settings.venv or venv_of(settings.package)
        broadcast = Broadcast(source, settings.server_timeout, library, venv)
        stack.push_async_callback(broadcast.close)
    weight_sync = WeightSync(source, config.run_dir / "sampler", tokenizer.encode(PROBE)[:PROBE_TOKENS], broadcast)
    weight_sync.clear()
    stack.callback(weight_sync.clear)
    return weight_sync
