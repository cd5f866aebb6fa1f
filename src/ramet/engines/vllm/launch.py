"""Attaches to a run's vLLM servers, or launches them as processes of this machine or on Ray Serve."""

import asyncio
import json
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from ramet.engines.build import EngineSpec
from ramet.engines.vllm import routes
from ramet.engines.vllm.adapter import AdapterFormat
from ramet.engines.vllm.command import VllmServer
from ramet.engines.vllm.guard.ramet_guard import KEY_VARIABLE
from ramet.engines.vllm.ray_serve.deployment import ANY_NODE, THIS_NODE, ReplicaSlot, deployed
from ramet.engines.vllm.replica import Replica
from ramet.errors import ConfigError
from ramet.model.loading import pick_device, precision_of
from ramet.model.source import Gpu
from ramet.runtime.coroutines import all_of
from ramet.runtime.gpus import VISIBLE, share_out
from ramet.runtime.http.client import Client
from ramet.runtime.processes.child import Output
from ramet.runtime.servers.launcher import Launcher, log_file

logger = logging.getLogger(__name__)

NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"

_SHARED_MEMORY = 0.5


@dataclass(frozen=True, slots=True)
class Servers:
    """`gpus_free` is None unless the servers share the learner's GPUs. `weight_transfer` is never `auto`."""

    spec: EngineSpec
    shares: Sequence[Sequence[Gpu]]
    weight_transfer: str
    adapter: AdapterFormat | None
    gpus_free: asyncio.Event | None
    stack: AsyncExitStack

    async def open(self, model: str) -> list[Replica]:
        replicas = await self._replicas(model)
        for replica, share in zip(replicas, self.shares, strict=True):
            replica.gpus = share
        return replicas

    async def _replicas(self, model: str) -> list[Replica]:
        settings, key = self.spec.generation.vllm_cfg, self.spec.generation.api_key
        if settings.urls:
            return [self._connect(number, url.removesuffix("/v1"), key) for number, url in enumerate(settings.urls)]
        server = self._server(model)
        servers = [_on(server, share) for share in self.shares]
        logger.info("Starting %s; the logs have their output.", ", ".join(map(_name, range(len(servers)))))
        if not settings.ray_serve:
            return await all_of(self._process(number, each) for number, each in enumerate(servers))
        slots = [
            ReplicaSlot(each, self._output(_name(number)), (share[0].node or THIS_NODE) if share else ANY_NODE)
            for number, (each, share) in enumerate(zip(servers, self.shares, strict=True))
        ]
        deployment = deployed(
            slots,
            self.spec.cluster,
            self._output("ray-serve"),
            gpus_each=0 if self.gpus_free else settings.tensor_parallel_size,
            startup_timeout_s=settings.server_timeout,
            gpus_free=self.gpus_free,
        )
        token, replicas = await self.stack.enter_async_context(deployment), []
        for number, slot in enumerate(slots):
            replicas.append(self._connect(number, slot.url, token, partial(getattr, slot, "moves")))
            slot.on_move = replicas[-1].move
        return replicas

    async def _process(self, number: int, server: VllmServer) -> Replica:
        launcher = Launcher(
            self._log_dir,
            startup_timeout_s=self.spec.generation.vllm_cfg.server_timeout,
            output=self._output,
            before_restart=self.gpus_free.wait if self.gpus_free else None,
        )
        running = await self.stack.enter_async_context(launcher.running([server.entry(_name(number))]))
        return self._connect(number, running[_name(number)].url, server.key, lambda: launcher.fleet.deaths)

    def _connect(self, number: int, url: str, token: str | None, deaths: Callable[[], int] = lambda: 0) -> Replica:
        generation = self.spec.generation
        where = "on Ray Serve" if generation.vllm_cfg.ray_serve else f"at {url}"
        connect = partial(Client, url, f"the vLLM server {number} {where}", token=token)
        sampling = connect(connections=generation.max_connections, timeout_s=None)
        # Of its own, or an update would queue behind the requests that it has paused.
        control = connect(timeout_s=generation.vllm_cfg.server_timeout)
        for client in (sampling, control):
            self.stack.push_async_callback(client.close)
        return Replica(sampling, control, deaths, generation.request_timeout_s)

    @property
    def _log_dir(self) -> Path:
        assert self.spec.run_dir is not None
        return self.spec.run_dir / "logs"

    def _output(self, name: str) -> Output:
        return Output(name, log_file(self._log_dir, name), quiet=True)

    def _server(self, model: str) -> VllmServer:
        policy, settings, trained = self.spec.model, self.spec.generation.vllm_cfg, self.spec.trained
        # The learner's GPUs may be on other machines than the run.
        device = torch.device("cuda") if trained and trained.source.gpus else pick_device(policy)
        flags: dict[str, object] = {
            "dtype": precision_of(policy, device),
            "max-model-len": self.spec.context_length,
            "tensor-parallel-size": settings.tensor_parallel_size,
            "logprobs-mode": "processed_logprobs",
            "generation-config": "vllm",
            "tokenizer": self.spec.tokenizer_name,
            "gpu-memory-utilization": settings.gpu_memory_utilization,
        }
        switches = ["--disable-uvicorn-access-log"]
        variables = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_API_KEY": "", "VLLM_MAX_STOP_STRINGS": "64"}
        if self.weight_transfer != "nccl" or not self.spec.cluster.ray_address:
            variables[NCCL_INTERFACE] = os.environ.get(NCCL_INTERFACE, "lo")
        if device.type == "cpu":
            switches.append("--no-enable-chunked-prefill")  # The CPU build crashes if it splits a seeded prompt.
        elif self.gpus_free:  # The CPU build refuses the flag, and only pauses when told to sleep.
            switches.append("--enable-sleep-mode")
            flags["gpu-memory-utilization"] = settings.gpu_memory_utilization or _SHARED_MEMORY
        if trained and policy.router_replay.enabled:
            switches += routes.FLAGS
        if self.adapter and trained:
            flags["max-loras"] = trained.max_staleness + 2
            switches += self.adapter.flags()
            variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if trained and (self.gpus_free or not policy.lora):
            variables["VLLM_SERVER_DEV_MODE"] = "1"
        if self.weight_transfer != "folder":
            flags["weight-transfer-config"] = json.dumps({"backend": self.weight_transfer})
        if self.weight_transfer == "ipc":
            variables |= {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", KEY_VARIABLE: secrets.token_hex(16)}
        given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        arguments, venv = [*given, *switches, *settings.extra_cli_args], str(settings.venv) if settings.venv else None
        return VllmServer(model, arguments, variables | settings.variables, venv, settings.package)


def gpu_shares(spec: EngineSpec) -> list[Sequence[Gpu]]:
    """Each server's GPUs. It has none here if it is attached, if there are none, or if Ray picks them."""
    settings, learner = spec.generation.vllm_cfg, spec.trained.source.gpus if spec.trained else []
    if settings.urls:
        return [[]] * len(settings.urls)
    count, size = settings.replicas, settings.tensor_parallel_size
    if spec.generation.colocated.enabled and learner:
        if not settings.ray_serve and any(gpu.node for gpu in learner):
            raise ConfigError(
                "policy.generation.colocated.enabled: the learner's GPUs are on a Ray cluster, so the servers need "
                "vllm_cfg.ray_serve: true to get there"
            )
        return _divided(learner, count, size)
    if spec.cluster.ray_address and settings.ray_serve:
        return [[]] * count
    given = share_out({_name(number): size for number in range(count)}).values()
    shares = [[Gpu(None, name) for name in each[VISIBLE].split(",")] if each else [] for each in given]
    taken = [gpu.name for share in shares for gpu in share if gpu in learner]
    if taken and not settings.gpu_memory_utilization:
        raise ConfigError(
            f"policy.generation.vllm_cfg: a server would fill GPU {taken[0]}, which the learner needs. Set "
            "policy.generation.colocated.enabled, or leave it room with gpu_memory_utilization"
        )
    return [[]] * count if settings.ray_serve else [*shares]


def _name(number: int) -> str:
    return f"vllm{number}"


def _on(server: VllmServer, gpus: Sequence[Gpu]) -> VllmServer:
    visible = {VISIBLE: ",".join(gpu.name for gpu in gpus)} if gpus else {}
    return replace(server, variables={**visible, **server.variables})


def _divided(gpus: Sequence[Gpu], count: int, size: int) -> list[Sequence[Gpu]]:
    """A server's GPUs are on one node."""
    shares: list[Sequence[Gpu]] = []
    for node in dict.fromkeys(gpu.node for gpu in gpus):
        there = [gpu for gpu in dict.fromkeys(gpus) if gpu.node == node]
        shares += [there[start : start + size] for start in range(0, len(there) - size + 1, size)]
    if len(shares) < count:
        raise ConfigError(
            f"policy.generation.vllm_cfg.replicas: is {count}, but the learner's {len(gpus)} GPUs hold {len(shares)} "
            f"servers that each have {size} on one node"
        )
    if len(shares) > count:
        logger.info("Some GPUs are idle while vLLM samples. vllm_cfg.replicas: %d would use them.", len(shares))
    return shares[:count]
