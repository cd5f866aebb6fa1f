"""A replica of the deployment claims a slot, runs vLLM on loopback, and relays the run's calls to it."""

import asyncio
import os
import secrets
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from ramet.engines.vllm.command import VllmServer
from ramet.engines.vllm.ray_serve.deployment import REPORT_PERIOD_S
from ramet.errors import ConfigError, RametError
from ramet.runtime.http.client import Client
from ramet.runtime.http.relay import Relay
from ramet.runtime.http.server import HttpError, serving
from ramet.runtime.servers.agent import NodeAgent
from ramet.runtime.servers.launcher import Launcher


class ReplicaAgent(NodeAgent):
    """`node` says which slots it may claim. Its relay listens at `address`, and demands the token."""

    def __init__(self, run_url: str, token: str, node: str, address: str) -> None:
        super().__init__("replica", REPORT_PERIOD_S, max_misses=40)
        self._run = Client(run_url, "the run", token=token, timeout_s=30)
        self._token = token
        self._identity = {"id": secrets.token_hex(8), "node": node, "address": address}
        self._may_start = asyncio.Event()
        self._relay_url: str | None = None

    async def live(self) -> None:
        """Raises once it has lost its slot, its server or its run."""
        try:
            while (job := await self.until_answered(partial(self._post, "/claim"))) is None:
                await asyncio.sleep(REPORT_PERIOD_S)
            os.environ.update(job["variables"])
            self._job = job
            await self.host()
        finally:
            await self._run.close()

    async def report(self, lines: list[tuple[str, str]], failure: Exception | None) -> None:
        url = message = None
        if self._relay_url and not self.fleet.down:
            url = f"{self._relay_url}/{self.fleet.deaths}"
        if failure is not None:
            message = str(failure) if isinstance(failure, RametError) else repr(failure)
        is_config_error = isinstance(failure, ConfigError)
        answer = await self._post("/report", url=url, lines=lines, failure=message, is_config_error=is_config_error)
        if answer["may_start"]:
            self._may_start.set()

    async def serve(self) -> None:
        timeout_s = self._job["startup_timeout_s"]
        launcher = Launcher(
            Path(), startup_timeout_s=timeout_s, fleet=self.fleet, output=self.output, before_restart=self._permission
        )
        server = VllmServer(**self._job["server"])
        entry = server.entry(self._job["name"])
        async with launcher.running([entry]) as servers, aclosing(Relay(server.key)) as relay:

            async def pass_on(request: web.Request) -> web.StreamResponse:
                _, life, path = request.raw_path.split("/", 2)
                if life != str(self.fleet.deaths):
                    raise HttpError(503, "this server has died")
                return await relay.stream(request, f"{servers[entry.name].url}/{path}")

            routes = [web.route("*", r"/{life:\d+}/{path:.*}", pass_on)]
            async with serving(routes, self._identity["address"], token=self._token) as self._relay_url:
                try:
                    await self.fleet.failed()
                finally:
                    self._relay_url = None

    async def _permission(self) -> None:
        self._may_start.clear()
        await self._may_start.wait()

    async def _post(self, path: str, **body: Any) -> Any:
        return (await self._run.post(path, self._identity | body)).json()
