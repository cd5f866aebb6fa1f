"""Starts servers side by side, starts again any that dies, and stops them all, however the block ends."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from ramet.errors import ConfigError, RametError, RunError
from ramet.fleet import venvs
from ramet.fleet.gpus import share_out
from ramet.fleet.ports import PortRange, check_free, reserved
from ramet.fleet.process import Command, Output, Process, Write, running
from ramet.loops import cancel
from ramet.web.client import Client, Unreachable
from ramet.web.server import LOOPBACK

logger = logging.getLogger(__name__)

Ports: TypeAlias = Mapping[str, int]

_ATTEMPTS = 3
_RESTART_PAUSE_S = 0.5
_PROBES = 4


@dataclass(frozen=True, slots=True)
class Entry:
    """A server on loopback. `command` is given its interpreter and every entry's port.

    With `patience_s`, a server that answers nothing for so long counts as dead.
    """

    name: str
    command: Callable[[Path, Ports], Command]
    python: Path | venvs.Needs = Path(sys.executable)
    port: int | None = None
    patience_s: float | None = None
    gpus: int = 0
    run: Callable[[Command, Write], AbstractAsyncContextManager[Process]] = running


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    url: str
    pid: int
    start_time: float = field(default_factory=time.time)


class Fleet:
    """How the launched servers are. `deaths` rises before a server comes back without the sessions that it held."""

    def __init__(self) -> None:
        self.deaths = 0
        self.on_restart: Callable[[Server], None] = lambda _: None
        self.on_change: Callable[[], None] = lambda: None
        self._down: dict[str, asyncio.Event] = {}
        self._failure: RunError | None = None
        self._failed = asyncio.Event()

    @property
    def down(self) -> list[str]:
        return list(self._down)

    def fail(self, failure: RunError) -> None:
        self._failure = self._failure or failure
        self._failed.set()

    async def failed(self) -> None:
        """Wait until a server cannot be restarted, and raise that."""
        await self._failed.wait()
        await self.recovered()

    async def recovered(self) -> None:
        """Wait until no server is being restarted. Raises if one cannot be."""
        while self._down:
            await next(iter(self._down.values())).wait()
        if self._failure is not None:
            raise self._failure

    @contextmanager
    def restarting(self, name: str) -> Iterator[None]:
        self.deaths += 1
        back = self._down[name] = asyncio.Event()
        self.on_change()
        try:
            yield
        except RunError as failure:
            self.fail(failure)
            raise
        finally:
            del self._down[name]
            back.set()
            self.on_change()


@dataclass(frozen=True, slots=True)
class Launcher:
    log_dir: Path
    ports: PortRange = field(default_factory=PortRange)
    venv_dir: Path = field(default_factory=venvs.default_cache)
    startup_timeout_s: float = 600
    secrets: Collection[str] = ()
    fleet: Fleet = field(default_factory=Fleet)
    output: Callable[[str], Output] | None = None
    """Takes each entry's lines in place of its file in `log_dir`."""
    before_restart: Callable[[], Awaitable[object]] | None = None
    """A server that has died stays down until this returns."""

    @asynccontextmanager
    async def running(self, entries: Sequence[Entry]) -> AsyncIterator[dict[str, Server]]:
        """Raises the first failure, which names its entry, once all that was started has ended."""
        for attempt in range(1, _ATTEMPTS + 1):
            async with AsyncExitStack() as stack:
                try:
                    servers = await self._start(entries, stack)
                except _PortTaken:
                    # Servers know each other's ports, so all start again.
                    if attempt < _ATTEMPTS:
                        continue
                    raise
                yield servers
                return

    async def _start(self, entries: Sequence[Entry], stack: AsyncExitStack) -> dict[str, Server]:
        ports = self._reserve(entries, stack.enter_context(ExitStack()))
        loop = asyncio.get_running_loop()
        ready: list[asyncio.Future[Server]] = [loop.create_future() for _ in entries]
        gpus = share_out({entry.name: entry.gpus for entry in entries})
        lives = [
            asyncio.create_task(self._live(entry, started, ports, gpus[entry.name]))
            for entry, started in zip(entries, ready, strict=True)
        ]
        stack.push_async_callback(cancel, [*lives, *ready])
        return {server.name: server for server in await asyncio.gather(*ready)}

    def _reserve(self, entries: Sequence[Entry], stack: ExitStack) -> dict[str, int]:
        ports: dict[str, int] = {}
        for entry in entries:
            if entry.port is not None:
                if entry.port in ports.values() or entry.port in self.ports.disallowed:
                    raise ConfigError(f"{entry.name}: its port {entry.port} is disallowed, or is another entry's too")
                check_free(entry.name, LOOPBACK, entry.port)
                ports[entry.name] = entry.port
        candidates = (port for port in self.ports.candidates() if port not in ports.values())
        for entry in entries:
            if entry.port is None:
                ports[entry.name] = stack.enter_context(reserved(entry.name, LOOPBACK, candidates))
        return ports

    async def _live(self, entry: Entry, ready: "asyncio.Future[Server]", ports: Ports, gpus: dict[str, str]) -> None:
        """One server's whole life. It ends by being cancelled."""
        path = log_file(self.log_dir, entry.name)
        output = self.output(entry.name) if self.output else Output(entry.name, path, self.secrets)
        url = f"http://{LOOPBACK}:{ports[entry.name]}"
        try:
            python = entry.python
            if isinstance(python, venvs.Needs):
                python = await venvs.interpreter_for(python, self.venv_dir, output)
            command = entry.command(python, ports)
            start = partial(
                self._started, entry, replace(command, variables={**gpus, **command.variables}), url, output
            )
            async with AsyncExitStack() as life:
                process = await start(life)
                ready.set_result(Server(entry.name, url, process.pid))
                while True:
                    death = f"{await _death(process, url, entry.patience_s)}. {output.tail()}"
                    logger.warning("The server %s is being restarted: it %s", entry.name, death)
                    with self.fleet.restarting(entry.name):
                        if self.before_restart:
                            await life.aclose()
                            await self.before_restart()
                        process = await _restarted(
                            start, life, f"the server {entry.name} cannot be restarted. It had {death}"
                        )
                    self.fleet.on_restart(Server(entry.name, url, process.pid))
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)

    async def _started(self, entry: Entry, command: Command, url: str, output: Output, life: AsyncExitStack) -> Process:
        """On the same port each time, which stays reserved, so that nobody has to learn a new address."""
        await life.aclose()
        process = await life.enter_async_context(entry.run(command, output.write))
        await self._wait_until_ready(entry, url, process.exited, output)
        return process

    async def _wait_until_ready(self, entry: Entry, url: str, exited: "asyncio.Task[int]", output: Output) -> None:
        deadline = time.monotonic() + self.startup_timeout_s
        while not await answers(url):
            await asyncio.wait([exited], timeout=0.05)
            if exited.done():
                taken = entry.port is None and "address already in use" in "".join(output.last_lines).lower()
                message = f"the server {entry.name} exited with code {exited.result()} as it started. {output.tail()}"
                # Like Ramet itself, most programs exit with 2 when they were told something wrong.
                raise (_PortTaken if taken else ConfigError if exited.result() == 2 else RunError)(message)
            if time.monotonic() > deadline:
                raise RunError(
                    f"the server {entry.name} did not answer within {self.startup_timeout_s:g} s. {output.tail()}"
                )


def log_file(folder: Path, name: str) -> Path:
    return folder / f"{name.replace('/', '_')}.log"


async def _death(process: Process, url: str, patience_s: float | None) -> str:
    # Probes are counted, not timed, so that a suspended machine does not wake up to dead servers.
    silences = 0
    while not (await asyncio.wait([process.exited], timeout=patience_s and patience_s / _PROBES))[0]:
        silences = 0 if await answers(url) else silences + 1
        if silences > _PROBES:
            return f"has not answered for {patience_s:g} s"
    return f"exited with code {process.exited.result()}"


async def _restarted(
    start: Callable[[AsyncExitStack], Awaitable[Process]], life: AsyncExitStack, complaint: str
) -> Process:
    for attempt in range(_ATTEMPTS):
        await asyncio.sleep(attempt * _RESTART_PAUSE_S)
        try:
            return await start(life)
        except (RametError, OSError) as error:
            logger.warning("A restart has failed: %s", error)
    raise RunError(complaint)


class _PortTaken(RunError):
    pass


async def answers(url: str) -> bool:
    """Whether anything answers `GET /` within two seconds, with whatever status."""
    client = Client(url, url, timeout_s=2)
    try:
        await client.get("/")
    except Unreachable:
        return False
    finally:
        await client.close()
    return True
