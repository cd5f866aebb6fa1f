"""One server on loopback: how it is run, and how its start and its death are detected."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from ramet.errors import ConfigError, RametError, RunError, Unreachable
from ramet.runtime import venvs
from ramet.runtime.http.client import Client
from ramet.runtime.processes.child import Command, Output, Process, Write, running

logger = logging.getLogger(__name__)

Ports: TypeAlias = Mapping[str, int]

_RESTARTS = 3
_RESTART_PAUSE_S = 0.5
_PROBES = 4


@dataclass(frozen=True, slots=True)
class ServerSpec:
    """`command` is given its interpreter and every entry's port.

    A server that answers nothing for `silence_timeout_s` counts as dead.
    """

    name: str
    command: Callable[[Path, Ports], Command]
    python: Path | venvs.Requirements = Path(sys.executable)
    port: int | None = None
    silence_timeout_s: float | None = None
    gpus: int = 0
    run: Callable[[Command, Write], AbstractAsyncContextManager[Process]] = running


class PortTaken(RunError):
    """Another program has taken a port that was chosen for a server."""


@dataclass(frozen=True, slots=True)
class ServerSupervisor:
    """An entry's processes, one after another. All have one URL, so that nobody has to learn a new address."""

    entry: ServerSpec
    command: Command
    url: str
    output: Output
    startup_timeout_s: float
    _stack: AsyncExitStack = field(default_factory=AsyncExitStack)

    async def start(self) -> Process:
        """Returns once it answers."""
        await self.aclose()
        entry, output = self.entry, self.output
        process = await self._stack.enter_async_context(entry.run(self.command, output.write))
        deadline = time.monotonic() + self.startup_timeout_s
        while not await answers(self.url):
            if (await asyncio.wait([process.exited], timeout=0.05))[0]:
                code = process.exited.result()
                taken = entry.port is None and "address already in use" in "".join(output.last_lines).lower()
                # Like Ramet itself, most programs exit with 2 when they were told something wrong.
                kind = ConfigError if code == 2 else RunError
                message = f"the server {entry.name} exited with code {code} as it started. {output.tail()}"
                raise PortTaken(message) if taken else kind(message)
            if time.monotonic() > deadline:
                late = f"did not answer within {self.startup_timeout_s:g} s"
                raise RunError(f"the server {entry.name} {late}. {output.tail()}")
        return process

    async def death_of(self, process: Process) -> str:
        """Wait until the server dies, and say how it did."""
        # Probes are counted, not timed, so that a suspended machine does not wake up to dead servers.
        timeout_s = self.entry.silence_timeout_s
        silences = 0
        while not (await asyncio.wait([process.exited], timeout=timeout_s and timeout_s / _PROBES))[0]:
            silences = 0 if await answers(self.url) else silences + 1
            if silences > _PROBES:
                return f"has not answered for {timeout_s:g} s. {self.output.tail()}"
        return f"exited with code {process.exited.result()}. {self.output.tail()}"

    async def restart(self, death: str) -> Process:
        for attempt in range(_RESTARTS):
            await asyncio.sleep(attempt * _RESTART_PAUSE_S)
            try:
                return await self.start()
            except (RametError, OSError) as error:
                logger.warning("A restart has failed: %s", error)
        raise RunError(f"the server {self.entry.name} cannot be restarted. It had {death}")

    async def aclose(self) -> None:
        """End the current process."""
        await self._stack.aclose()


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
