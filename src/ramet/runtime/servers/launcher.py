"""Starts servers side by side, starts again any that dies, and stops them all, however the block ends."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ramet.errors import RunError
from ramet.runtime import venvs
from ramet.runtime.coroutines import cancel
from ramet.runtime.gpus import share_out
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.processes.child import Command, Output
from ramet.runtime.servers.ports import PortRange
from ramet.runtime.servers.supervisor import Ports, PortTaken, ServerSpec, ServerSupervisor

logger = logging.getLogger(__name__)

_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    url: str
    pid: int


class Fleet:
    """The health of the launched servers. `deaths` rises before one comes back without the sessions that it held."""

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
    fleet: Fleet = field(default_factory=Fleet)
    output: Callable[[str], Output] | None = None
    """Takes each entry's lines in place of its file in `log_dir`."""
    before_restart: Callable[[], Awaitable[object]] | None = None
    """A server that has died stays down until this returns."""

    @asynccontextmanager
    async def running(self, entries: Sequence[ServerSpec]) -> AsyncIterator[dict[str, Server]]:
        """Raises the first failure, which names its entry, once all that was started has ended."""
        for attempt in range(1, _ATTEMPTS + 1):
            async with AsyncExitStack() as stack:
                try:
                    servers = await self._start(entries, stack)
                except PortTaken:
                    # Servers know each other's ports, so all start again.
                    if attempt < _ATTEMPTS:
                        continue
                    raise
                yield servers
                return

    async def _start(self, entries: Sequence[ServerSpec], stack: AsyncExitStack) -> dict[str, Server]:
        ports = stack.enter_context(self.ports.reserving({entry.name: entry.port for entry in entries}))
        loop = asyncio.get_running_loop()
        ready: list[asyncio.Future[Server]] = [loop.create_future() for _ in entries]
        gpus = share_out({entry.name: entry.gpus for entry in entries})
        tasks = [
            asyncio.create_task(self._supervise(entry, started, ports, gpus[entry.name]))
            for entry, started in zip(entries, ready, strict=True)
        ]
        stack.push_async_callback(cancel, [*tasks, *ready])
        return {server.name: server for server in await asyncio.gather(*ready)}

    async def _supervise(
        self, entry: ServerSpec, ready: "asyncio.Future[Server]", ports: Ports, gpus: dict[str, str]
    ) -> None:
        """Start one server and restart it whenever it dies, until this is cancelled."""
        path = log_file(self.log_dir, entry.name)
        output = self.output(entry.name) if self.output else Output(entry.name, path)
        url = f"http://{LOOPBACK}:{ports[entry.name]}"
        try:
            python = entry.python
            if isinstance(python, venvs.Requirements):
                python = await venvs.interpreter_for(python, self.venv_dir, output)
            command = entry.command(python, ports)
            command = replace(command, variables={**gpus, **command.variables, **_path(python, command)})
            async with aclosing(ServerSupervisor(entry, command, url, output, self.startup_timeout_s)) as supervisor:
                process = await supervisor.start()
                ready.set_result(Server(entry.name, url, process.pid))
                while True:
                    death = await supervisor.death_of(process)
                    logger.warning("The server %s is being restarted: it %s", entry.name, death)
                    with self.fleet.restarting(entry.name):
                        if self.before_restart:
                            await supervisor.aclose()
                            await self.before_restart()
                        process = await supervisor.restart(death)
                    self.fleet.on_restart(Server(entry.name, url, process.pid))
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)


def _path(python: Path, command: Command) -> dict[str, str]:
    """A server in a venv of its own finds that venv's programs. Without `ninja`, vLLM goes on without FlashInfer."""
    if python == Path(sys.executable):
        return {}
    others = command.variables.get("PATH", os.environ.get("PATH", os.defpath))
    return {"PATH": os.pathsep.join([str(python.absolute().parent), others])}


def log_file(folder: Path, name: str) -> Path:
    return folder / f"{name.replace('/', '_')}.log"
