"""The process of one instance of a shard. It launches the shard's servers, and is their only link with the run.

The servers know no token, so they stay on loopback. The run reaches them through a relay that demands its token, and
they reach its gateway through one that adds it. The process ends once the run no longer answers its reports.
"""

import logging
import math
import os
import sys
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from aiohttp import web

from ramet.errors import RametError, RequestFailed
from ramet.integrations.gym.launching import launcher_for
from ramet.integrations.gym.provider import GymProvider
from ramet.integrations.shards.instance import REPORT_PERIOD_S, Report, ShardContents
from ramet.redaction import hiding
from ramet.runtime.coroutines import run_async
from ramet.runtime.http.client import Client, raise_file_limit
from ramet.runtime.http.relay import Relay
from ramet.runtime.http.server import NODE_VARIABLE, HttpError, serving
from ramet.runtime.placement import ADDRESS_VARIABLE
from ramet.runtime.servers.agent import NodeAgent
from ramet.runtime.servers.launcher import Server

RUN_VARIABLE = "RAMET_RUN_URL"
RUN_TOKEN_VARIABLE = "RAMET_RUN_TOKEN"


class _InstanceAgent(NodeAgent):
    def __init__(self, run: Client, token: str, job: dict[str, Any]) -> None:
        max_misses = math.ceil(4 * job["silence_timeout_s"] / REPORT_PERIOD_S)
        super().__init__("instance", REPORT_PERIOD_S, max_misses, longest_line=4000)
        self._run = run
        self._token = token
        self._job = job
        self._address = os.environ[ADDRESS_VARIABLE]
        self._servers: dict[str, Server] = {}
        self._relay_url = ""
        self._restarted: dict[str, Server] = {}
        self._known_deaths = 0

    async def serve(self) -> None:
        job = self._job
        contents = ShardContents.model_validate(job["contents"])
        async with AsyncExitStack() as stack:
            stack.enter_context(hiding(job["secrets"]))
            inward = await stack.enter_async_context(aclosing(Relay()))
            outward = await stack.enter_async_context(aclosing(Relay(self._token)))
            providers = contents.providers(await GymProvider.load(contents.gym) if contents.gym else None, {})
            stack.push_async_callback(providers.close)

            async def to_gateway(request: web.Request) -> web.StreamResponse:
                return await outward.stream(request, job["gateway_url"] + request.raw_path)

            async def to_server(request: web.Request) -> web.Response:
                server = list(self._servers.values())[int(request.match_info["number"])]
                self._check_deaths_are_known()
                answer = await inward.pass_on(request, "/".join([server.url, *request.raw_path.split("/")[3:]]))
                self._check_deaths_are_known()  # An agent's own calls to its servers do not come through here.
                return answer

            gateway_url = await stack.enter_async_context(serving([web.route("*", "/{_:.+}", to_gateway)]))
            routes = [web.route("*", r"/servers/{number:\d+}/{_:.*}", to_server)]
            self._relay_url = await stack.enter_async_context(serving(routes, self._address, token=self._token))
            launcher = replace(launcher_for(contents.variables, Path(), self.fleet), output=self.output)
            self.fleet.on_restart = lambda server: self._restarted.update({server.name: server})
            self.fleet.on_change = self.news.set
            self._servers = await stack.enter_async_context(launcher.running(providers.servers(gateway_url)))
            self.news.set()
            await self.fleet.failed()

    def _check_deaths_are_known(self) -> None:
        if self._known_deaths != self.fleet.deaths:
            raise HttpError(503, "a server of this instance has just died")

    async def report(self, lines: list[tuple[str, str]], failure: Exception | None) -> None:
        servers = {
            name: (f"{self._relay_url}/servers/{number}", self._restarted.get(name, server).pid)
            for number, (name, server) in enumerate(self._servers.items())
        }
        deaths = self.fleet.deaths
        # Any other error is a bug, whose traceback the run finds in this process's output.
        message = str(failure) if isinstance(failure, RametError) else None
        report = Report(os.environ[NODE_VARIABLE], self._address, servers, self.fleet.down, deaths, lines, message)
        (await self._run.post("/report", report)).json()
        self._known_deaths = deaths


async def _host(url: str, token: str) -> None:
    run = Client(url, "the run", token=token, timeout_s=60)
    try:
        job = (await run.get("/job")).json()
        _adopt(job)
        await _InstanceAgent(run, token, job).host()
    finally:
        await run.close()


def _adopt(job: dict[str, Any]) -> None:
    """Become as like the run's own process as this node allows."""
    for name, value in job["environment"].items():
        os.environ.setdefault(name, value)
    sys.path += [path for path in job["search_path"] if path not in sys.path]
    with suppress(OSError):
        os.chdir(job["folder"])


def main() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    raise_file_limit()
    try:
        with suppress(KeyboardInterrupt):
            run_async(_host(os.environ.pop(RUN_VARIABLE), os.environ.pop(RUN_TOKEN_VARIABLE)))
    except (RametError, RequestFailed) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
