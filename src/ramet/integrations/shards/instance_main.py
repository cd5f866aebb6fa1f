"""The process of one instance of a shard. It launches the shard's servers, and is their only link with the run.

The servers know no token, so they stay on loopback. The run reaches them through a relay that demands its token, and
they reach its gateway through one that adds it. The process ends once the run no longer answers its reports.
"""

import asyncio
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from aiohttp import web

from ramet.errors import NotScored, RametError, RunError
from ramet.integrations.gym.launching import launcher_for
from ramet.integrations.gym.provider import GymProvider
from ramet.integrations.shards.contents import ShardContents
from ramet.integrations.shards.instance import REPORT_PERIOD_S, Report
from ramet.redaction import hiding
from ramet.runtime.coroutines import all_of, run_async, within
from ramet.runtime.http.client import Client, Unreachable, raise_file_limit
from ramet.runtime.http.relay import Relay
from ramet.runtime.http.server import NODE_VARIABLE, HttpError, serving
from ramet.runtime.placement import ADDRESS_VARIABLE
from ramet.runtime.processes.child import Output
from ramet.runtime.servers.launcher import Fleet, Server

RUN_VARIABLE, RUN_TOKEN_VARIABLE = "RAMET_RUN_URL", "RAMET_RUN_TOKEN"

_UNSENT_LINES, _LINES_IN_A_REPORT, _LONGEST_LINE = 100_000, 1000, 4000


class _Logs:
    """The lines that the run has yet to write, so that nodes need no disk that they share."""

    def __init__(self, news: asyncio.Event) -> None:
        self._news = news
        self._unsent: deque[tuple[str, str]] = deque()
        self._dropped = 0

    def add(self, name: str, lines: Sequence[str]) -> None:
        kept = lines[: max(0, _UNSENT_LINES - len(self._unsent))]
        self._unsent += ((name, line[:_LONGEST_LINE]) for line in kept)
        self._dropped += len(lines) - len(kept)
        if len(self._unsent) >= _LINES_IN_A_REPORT:
            self._news.set()

    @contextmanager
    def sending(self) -> Iterator[list[tuple[str, str]]]:
        """The next lines, which are kept if the block fails."""
        if self._dropped:
            self._unsent.append(("instance", f"{self._dropped} lines were dropped, as the run did not take them."))
            self._dropped = 0
        yield (lines := list(islice(self._unsent, _LINES_IN_A_REPORT)))
        for _ in lines:
            self._unsent.popleft()
        if self._unsent:
            self._news.set()

    def __bool__(self) -> bool:
        return bool(self._unsent)


class _Host:
    def __init__(self, run: Client, token: str, job: dict[str, Any]) -> None:
        self._run = run
        self._token = token
        self._job = job
        self._address = os.environ[ADDRESS_VARIABLE]
        self._fleet = Fleet()
        self._servers: dict[str, Server] = {}
        self._relay_url = ""
        self._restarted: dict[str, Server] = {}
        self._known_deaths = 0
        self._news = asyncio.Event()
        self._logs = _Logs(self._news)

    async def serve(self) -> None:
        job = self._job
        contents = ShardContents.model_validate(job["contents"])
        async with AsyncExitStack() as stack:
            stack.enter_context(hiding(job["secrets"]))
            inward, outward = Relay(), Relay(self._token)
            parts = contents.providers(await GymProvider.load(contents.gym) if contents.gym else None, {})
            for each in (inward, outward, parts):
                stack.push_async_callback(each.close)

            async def to_gateway(request: web.Request) -> web.Response:
                return await outward.pass_on(request, job["gateway_url"] + request.raw_path)

            async def to_server(request: web.Request) -> web.Response:
                server = list(self._servers.values())[int(request.match_info["number"])]
                self._check_deaths_are_known()
                answer = await inward.pass_on(request, "/".join([server.url, *request.raw_path.split("/")[3:]]))
                self._check_deaths_are_known()  # An agent's own calls to its servers do not come through here.
                return answer

            gateway_url = await stack.enter_async_context(serving([web.route("*", "/{_:.+}", to_gateway)]))
            routes = [web.route("*", r"/servers/{number:\d+}/{_:.*}", to_server)]
            self._relay_url = await stack.enter_async_context(serving(routes, self._address, token=self._token))
            launcher = replace(launcher_for(contents.variables, Path(), self._fleet), output=self._output)
            self._fleet.on_restart = lambda server: self._restarted.update({server.name: server})
            self._fleet.on_change = self._news.set
            self._servers = await stack.enter_async_context(launcher.running(parts.servers(gateway_url)))
            self._news.set()
            await self._fleet.failed()

    def _output(self, name: str) -> Output:
        return Output(name, quiet=True, forward=partial(self._logs.add, name))

    def _check_deaths_are_known(self) -> None:
        if self._known_deaths != self._fleet.deaths:
            raise HttpError(503, "a server of this instance has just died")

    async def keep_reporting(self) -> None:
        misses = 0
        while misses * REPORT_PERIOD_S < 4 * self._job["silence_timeout_s"]:
            self._news.clear()
            try:
                await self.report()
                misses = 0
            except Unreachable:
                misses += 1
            with suppress(TimeoutError):
                await within(REPORT_PERIOD_S, self._news.wait())
        raise RunError("the run no longer answers")

    async def report(self, failure: str | None = None) -> None:
        servers = {
            name: (f"{self._relay_url}/servers/{number}", self._restarted.get(name, server).pid)
            for number, (name, server) in enumerate(self._servers.items())
        }
        node, deaths = os.environ[NODE_VARIABLE], self._fleet.deaths
        with self._logs.sending() as lines:
            report = Report(node, self._address, servers, self._fleet.down, deaths, lines, failure)
            (await self._run.post("/report", report)).json()
        self._known_deaths = deaths

    async def report_last(self, failure: str | None) -> None:
        await self.report(failure)
        while self._logs:
            await self.report(failure)


async def _host(url: str, token: str) -> None:
    run = Client(url, "the run", token=token, timeout_s=60)
    try:
        _adopt(job := (await run.get("/job")).json())
        host, failure = _Host(run, token, job), None
        try:
            await all_of([host.serve(), host.keep_reporting()])
        except RametError as error:
            failure = str(error)
            raise
        finally:
            with suppress(NotScored, TimeoutError):
                await within(3, host.report_last(failure))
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
    except (RametError, NotScored) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
