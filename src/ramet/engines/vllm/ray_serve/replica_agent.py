"""What a replica of the deployment does: it claims a seat, runs vLLM on loopback, and relays the run's calls to it."""

import asyncio
import os
import secrets
from collections import deque
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from ramet.engines.vllm.command import VllmServer
from ramet.engines.vllm.ray_serve.deployment import REPORT_PERIOD_S
from ramet.errors import ConfigError, NotScored, RametError
from ramet.runtime.coroutines import cancel
from ramet.runtime.http.client import Client, Unreachable
from ramet.runtime.http.relay import Relay
from ramet.runtime.http.server import HttpError, serving
from ramet.runtime.processes.child import Output
from ramet.runtime.servers.launcher import Fleet, Launcher

_ATTEMPTS = 40


class Orphaned(Exception):
    """The run has gone."""


class ReplicaAgent:
    """`node` is which seats it may take, and `address` where its relay listens, behind the token."""

    def __init__(self, run_url: str, token: str, node: str, address: str) -> None:
        self._run = Client(run_url, "the run", token=token, timeout_s=30)
        self._token = token
        self._self = {"id": secrets.token_hex(8), "node": node, "address": address}
        self._fleet = Fleet()
        self._may_start = asyncio.Event()
        self._relay_url: str | None = None
        self._unsent: deque[str] = deque(maxlen=10_000)

    async def live(self) -> None:
        """Returns once it has lost its seat or its server."""
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._run.close)
            while (job := await self._tell("/claim", {})) is None:
                await asyncio.sleep(REPORT_PERIOD_S)
            os.environ.update(job["variables"])
            hosting = asyncio.create_task(self._host(job))
            stack.push_async_callback(cancel, [hosting])
            while not hosting.done():
                await asyncio.wait([hosting], timeout=REPORT_PERIOD_S)
                failure = hosting.exception() if hosting.done() else None
                try:
                    if (await self._tell("/report", self._news(failure)))["may_start"]:
                        self._may_start.set()
                except NotScored:
                    return

    def _news(self, failure: BaseException | None) -> dict[str, Any]:
        lines = list(self._unsent)
        self._unsent.clear()
        return {
            "url": f"{self._relay_url}/{self._fleet.deaths}" if self._relay_url and not self._fleet.down else None,
            "lines": lines,
            "failure": failure and (str(failure) if isinstance(failure, RametError) else repr(failure)),
            "is_config_error": isinstance(failure, ConfigError),
        }

    async def _host(self, job: dict[str, Any]) -> None:
        launcher = Launcher(
            Path(),
            startup_timeout_s=job["startup_timeout_s"],
            fleet=self._fleet,
            output=partial(Output, quiet=True, forward=self._unsent.extend),
            before_restart=self._permission,
        )
        async with AsyncExitStack() as stack:
            entry = VllmServer(**job["server"]).entry(job["name"])
            servers = await stack.enter_async_context(launcher.running([entry]))
            stack.push_async_callback((relay := Relay()).close)

            async def pass_on(request: web.Request) -> web.StreamResponse:
                _, life, path = request.raw_path.split("/", 2)
                if life != str(self._fleet.deaths):
                    raise HttpError(503, "this server has died")
                return await relay.stream(request, f"{servers[entry.name].url}/{path}")

            routes = [web.route("*", r"/{life:\d+}/{path:.*}", pass_on)]
            self._relay_url = await stack.enter_async_context(serving(routes, self._self["address"], token=self._token))
            await self._fleet.failed()

    async def _permission(self) -> None:
        self._may_start.clear()
        await self._may_start.wait()

    async def _tell(self, path: str, body: dict[str, Any]) -> Any:
        """Attempts are counted, not timed, so a run that is only busy has far longer than one that has gone."""
        for _ in range(_ATTEMPTS):
            try:
                answer = await self._run.post(path, self._self | body)
                if answer.status != 401:  # Its port may have gone to another server.
                    return answer.json()
            except Unreachable:
                pass
            await asyncio.sleep(REPORT_PERIOD_S)
        raise Orphaned
