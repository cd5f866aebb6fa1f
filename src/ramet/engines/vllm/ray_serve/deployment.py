"""vLLM servers as the replicas of a Ray Serve deployment, as the run sees them.

Serve decides where a replica runs, and replaces one that dies. Its proxy is not used, because weights go to every
replica and a group's requests to one. So each replica claims one of the run's slots, and reports the URL at which it
answers. A URL stands for one process of vLLM: whoever holds it can never reach a server that was started later.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from aiohttp import web

from ramet.engines.vllm.command import VllmServer
from ramet.errors import ConfigError, RequestFailed, RunError
from ramet.runtime.coroutines import within
from ramet.runtime.http.client import Client
from ramet.runtime.http.server import HttpError, body_of, reply, serving
from ramet.runtime.processes.child import Output
from ramet.runtime.ray.job import NotPlaced, ray_job
from ramet.runtime.ray.settings import ClusterSettings

logger = logging.getLogger(__name__)

ANY_NODE, THIS_NODE = "any", "here"
REPORT_PERIOD_S = 0.25

_CLIENT = "ramet.engines.vllm.ray_serve.client"
_SILENCE_S = 3
_CALL_S = 180
_BUILD_S = 3600


@dataclass(slots=True)
class ReplicaSlot:
    """One of the run's servers, whichever replica holds it. `node` may also be Ray's id of one."""

    server: VllmServer
    output: Output
    node: str = ANY_NODE
    url: str = ""
    moves: int = 0
    on_move: Callable[[str], None] = lambda _: None
    holder: str | None = None
    heard: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class _SlotRegistry:
    slots: Sequence[ReplicaSlot]
    cluster: ClusterSettings
    startup_timeout_s: float
    gpus_free: asyncio.Event | None
    failure: Exception | None = None

    async def claim(self, request: web.Request) -> web.Response:
        """Serve starts a further replica only if it has given one up, which is then the one that has gone silent."""
        body = await body_of(request)
        mine = [slot for slot in self.slots if slot.node == body["node"]]
        slot = min(mine, key=lambda slot: (slot.holder != body["id"], slot.holder is not None, slot.heard))
        is_held = slot.holder not in (None, body["id"]) and time.monotonic() - slot.heard < _SILENCE_S
        if is_held or not self._may_start():
            return reply(None)
        slot.holder = body["id"]
        slot.heard = time.monotonic()
        slot.output.write([f"Ray Serve has placed it on {body['address']}."])
        # The run's own cluster has a temporary home folder, which holds neither venvs nor models.
        variables = {} if self.cluster.ray_address else {"HOME": str(Path.home())}
        job = {"name": slot.output.name, "server": asdict(slot.server), "startup_timeout_s": self.startup_timeout_s}
        return reply(job | {"variables": variables})

    async def report(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        slot = next((slot for slot in self.slots if slot.holder == body["id"]), None)
        if slot is None:
            raise HttpError(410, "another replica has taken this one's slot")
        slot.heard = time.monotonic()
        slot.output.write(line for _, line in body["lines"])
        if body["failure"]:
            slot.holder = None
            message = slot.output.masked(body["failure"])
            self.failure = (ConfigError if body["is_config_error"] else RunError)(message)
            if slot.url:
                logger.warning("Ray Serve is to replace %s: %s", slot.output.name, message)
        elif body["url"] not in (None, slot.url):
            if slot.url:
                logger.warning("The server %s had died, and has been replaced.", slot.output.name)
                slot.moves += 1
            slot.url = body["url"]
            slot.on_move(slot.url)
        return reply({"may_start": self._may_start()})

    async def wait_until_up(self, ray: Client) -> None:
        started = time.monotonic()
        placed = None
        limit = self.startup_timeout_s + (30 if all(slot.server.venv for slot in self.slots) else _BUILD_S)
        while missing := [slot for slot in self.slots if not slot.url]:
            if self.failure:
                raise self.failure
            if placed is None and all(slot.holder for slot in self.slots):
                placed = time.monotonic()
            if placed is None:
                await self._check_placement(ray, time.monotonic() - started)
            elif time.monotonic() - placed > limit:
                raise RunError(f"{missing[0].output.name} was not up within {limit:g} s. {missing[0].output.tail()}")
            await asyncio.sleep(0.25)

    async def _check_placement(self, ray: Client, waited_s: float) -> None:
        status = await _ask(ray, "/status")
        limit = self.cluster.placement_timeout_s
        if status["failed"]:
            raise NotPlaced(f"Ray Serve could not start the vLLM servers: {status['message']}")
        if waited_s > limit:
            raise NotPlaced(f"Ray Serve could not place the vLLM servers within {limit:g} s. {status['message']}")

    def _may_start(self) -> bool:
        return self.gpus_free is None or self.gpus_free.is_set()


@asynccontextmanager
async def deployed(
    slots: Sequence[ReplicaSlot],
    cluster: ClusterSettings,
    output: Output,
    *,
    gpus_each: int,
    startup_timeout_s: float,
    gpus_free: asyncio.Event | None,
) -> AsyncIterator[str]:
    """Every slot has a URL during the block. Gives the token for them. No server starts unless `gpus_free` is set."""
    if find_spec("ray") is None or find_spec("grpc") is None:
        raise ConfigError("policy.generation.vllm_cfg.ray_serve: needs Ramet's 'ray' extra, which brings Ray Serve")
    token = secrets.token_hex(16)
    registry = _SlotRegistry(slots, cluster, startup_timeout_s, gpus_free)
    job = {"gpus": gpus_each, "nodes": Counter(slot.node for slot in slots)}
    gpus = gpus_each * len(slots)
    async with ray_job(_CLIENT, job, cluster.ray_address, cluster.placement_timeout_s, output, gpus) as ray:
        routes = [web.post("/claim", registry.claim), web.post("/report", registry.report)]
        async with serving(routes, await _ask(ray, "/address"), token=token) as url:
            await _ask(ray, "/deploy", url=url, token=token)
            await registry.wait_until_up(ray)
            try:
                yield token
            finally:
                await asyncio.sleep(2 * REPORT_PERIOD_S)  # For the last lines of the logs.


async def _ask(ray: Client, path: str, **body: str) -> Any:
    try:
        return (await within(_CALL_S, ray.post(path, body))).json()
    except (RequestFailed, TimeoutError) as error:
        reason = str(error) or f"Ray did not answer within {_CALL_S} s"
        raise NotPlaced(f"Ray Serve could not start the vLLM servers: {reason}") from error
