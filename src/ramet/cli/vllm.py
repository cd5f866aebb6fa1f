"""Attaches to a run's vLLM servers, or launches them."""

import logging
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ramet.config.schema import Config
from ramet.engines.vllm.engine import VllmEngine
from ramet.engines.vllm.publisher import PROBE, Publisher
from ramet.engines.vllm.replica import Replica
from ramet.errors import ConfigError, NotScored, RunError
from ramet.fleet.gpus import share_out
from ramet.fleet.launcher import Entry, Fleet, Launcher, Ports
from ramet.fleet.process import Command
from ramet.fleet.venvs import Needs
from ramet.loops import all_of
from ramet.model.loading import pick_device, precision_of
from ramet.model.lora import base_of
from ramet.model.source import Source
from ramet.settings import secrets_in
from ramet.web.client import Client
from ramet.web.server import LOOPBACK

logger = logging.getLogger(__name__)

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


async def open_engine(
    config: Config, model: str, length: int, end_ids: frozenset[int], publisher: Publisher | None, stack: AsyncExitStack
) -> VllmEngine:
    """`model` is what launched servers start on, and `length` the longest sequence."""
    generation, settings = config.policy.generation, config.policy.generation.vllm_cfg
    if base_of(model):
        raise ConfigError(f"policy.model_name: vLLM cannot start on the adapter {model}; `ramet export` merges it")
    servers = [(url.removesuffix("/v1"), Fleet()) for url in settings.urls]
    servers = servers or await _launch(config, model, length, stack, trains=publisher is not None)
    replicas = []
    for number, (url, fleet) in enumerate(servers):
        connect = partial(Client, url, f"the vLLM server {number} at {url}", token=generation.api_key)
        sampling = connect(connections=generation.max_connections, timeout_s=generation.request_timeout_s)
        # Of its own, or an update would queue behind the requests that it has paused.
        control = connect(timeout_s=settings.server_timeout)
        for client in (sampling, control):
            stack.push_async_callback(client.close)
        replicas.append(Replica(sampling, control, partial(getattr, fleet, "deaths")))
    try:
        limits = await all_of(replica.wait_until_up(settings.server_timeout) for replica in replicas)
    except (NotScored, RunError, LookupError) as error:
        raise ConfigError(f"policy.generation.vllm_cfg.urls: {error}") from error
    if (limit := min(limit or length for limit in limits)) < length:
        raise ConfigError(
            f"policy.max_total_sequence_length: is {length}, but a vLLM server's max_model_len is {limit}"
        )
    if publisher is None and settings.urls:
        _check_served(replicas, model)
    return VllmEngine(replicas, end_ids, publisher, settings.server_timeout)


def _check_served(replicas: Sequence[Replica], model: str) -> None:
    for replica in replicas:
        if model not in (replica.started_on, str(Path(replica.started_on).resolve())):
            raise ConfigError(f"policy.model_name: is {model}, but {replica.name} was started on {replica.started_on}")
    logger.warning("Running vLLM servers are taken as they are. If a run has trained on them, they hold its weights.")


def open_publisher(config: Config, source: Source, tokenizer: Any, stack: AsyncExitStack) -> Publisher:
    assert config.run_dir is not None
    publisher = Publisher(source, config.run_dir / "sampler", tokenizer.encode(PROBE)[:32])
    publisher.clear()
    stack.callback(publisher.clear)
    return publisher


async def _launch(
    config: Config, model: str, length: int, stack: AsyncExitStack, *, trains: bool
) -> list[tuple[str, Fleet]]:
    settings = config.policy.generation.vllm_cfg
    names = [f"vllm{number}" for number in range(settings.replicas)]
    gpus = share_out(dict.fromkeys(names, settings.tensor_parallel_size))
    python = settings.venv / "bin" / "python" if settings.venv else Needs(sys.executable, [settings.package])
    flags, variables = _options(config, length, trains=trains)

    async def launch(name: str) -> tuple[str, Fleet]:
        def command(python: Path, ports: Ports) -> Command:
            arguments = ["serve", model, "--host", LOOPBACK, "--port", str(ports[name]), *flags]
            return Command([python.with_name("vllm"), *arguments], variables | gpus[name] | settings.variables)

        assert config.run_dir is not None
        hidden = secrets_in(config.model_dump())
        launcher = Launcher(
            config.run_dir / "logs", startup_timeout_s=settings.server_timeout, secrets=hidden, quiet=True
        )
        return (await stack.enter_async_context(launcher.running([Entry(name, command, python)])))[
            name
        ].url, launcher.fleet

    logger.info("Starting %s; the logs have their output.", ", ".join(names))
    return await all_of(map(launch, names))


def _options(config: Config, length: int, *, trains: bool) -> tuple[list[str], dict[str, str]]:
    policy, settings = config.policy, config.policy.generation.vllm_cfg
    flags: dict[str, object] = {
        "dtype": precision_of(policy, pick_device(policy)),
        "max-model-len": length,
        "tensor-parallel-size": settings.tensor_parallel_size,
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",
        "tokenizer": policy.tokenizer.name,
        "gpu-memory-utilization": settings.gpu_memory_utilization,
    }
    switches, variables = ["--disable-uvicorn-access-log"], {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"VLLM_API_KEY": "", "VLLM_MAX_STOP_STRINGS": "64"}
    if pick_device(policy).type == "cpu":
        switches.append("--no-enable-chunked-prefill")  # The CPU build crashes if it splits a prompt that has a seed.
    if policy.lora and trains:
        flags["max-lora-rank"] = next((rank for rank in _LORA_RANKS if rank >= policy.lora.dim), policy.lora.dim)
        flags["max-loras"] = config.grpo.max_trajectory_age_steps + 2
        switches.append("--enable-lora")
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    elif trains:
        variables["VLLM_SERVER_DEV_MODE"] = "1"
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return [*given, *switches, *settings.extra_cli_args], variables
