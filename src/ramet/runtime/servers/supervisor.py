"""One server on loopback: how it is run, and how its start and its death are told."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ramet.errors import ConfigError, RametError, RunError, Unreachable
from ramet.runtime import venvs
from ramet.runtime.http.client import Client
from ramet.runtime.processes.child import Command, Output, Process, Write, running

logger = logging.getLogger(__name__)

Ports: TypeAlias = Mapping[str, int]

_RESTARTS, _RESTART_PAUSE_S = 3, 0.5
_PROBES = 4


@dataclass(frozen=True, slots=True)
class ServerSpec:
    """`command` is given its interpreter and every entry's port.

    With `patience_s`, a server that answers nothing for so long counts as dead.
    """

    name: str
    command: Callable[[Path, Ports], Command]
    python: Path | venvs.Requirements = Path(sys.executable)
    port: int | None = None
    patience_s: float | None = None
    gpus: int = 0
    run: Callable[[Command, Write], AbstractAsyncContextManager[Process]] = running


class PortTaken(RunError):
    """Another program has taken a port that was chosen for a server."""


class ServerSupervisor:
    """An entry's processes, one after another. All have one URL, so that nobody has to learn a new address."""

    def __init__(self, entry: ServerSpec, command: Command, url: str, output: Output, startup_timeout_s: float) -> None:
        self._entry = entry
        self._command = command
        self._url = url
        self._output = output
        self._startup_timeout_s = startup_timeout_s
        self._stack = AsyncExitStack()

    async def start(self) -> Process:
        """Returns once it answers."""
        await self.aclose()
        entry, output = self._entry, self._output
        process = await self._stack.enter_async_context(entry.run(self._command, output.write))
        deadline = time.monotonic() + self._startup_timeout_s
        while not await answers(self._url):
            if (await asyncio.wait([process.exited], timeout=0.05))[0]:
                code = process.exited.result()
                taken = entry.port is None and "address already in use" in "".join(output.last_lines).lower()
                # Like Ramet itself, most programs exit with 2 when they were told something wrong.
                kind = PortTaken if taken else ConfigError if code == 2 else RunError
                raise kind(f"the server {entry.name} exited with code {code} as it started. {output.tail()}")
            if time.monotonic() > deadline:
                late = f"did not answer within {self._startup_timeout_s:g} s"
                raise RunError(f"the server {entry.name} {late}. {output.tail()}")
        return process

    async def death_of(self, process: Process) -> str:
        """Wait for it, and say how it came."""
        # Probes are counted, not timed, so that a suspended machine does not wake up to dead servers.
        patience_s, silences = self._entry.patience_s, 0
        while not (await asyncio.wait([process.exited], timeout=patience_s and patience_s / _PROBES))[0]:
            silences = 0 if await answers(self._url) else silences + 1
            if silences > _PROBES:
                return f"has not answered for {patience_s:g} s. {self._output.tail()}"
        return f"exited with code {process.exited.result()}. {self._output.tail()}"

    async def restart(self, death: str) -> Process:
        for attempt in range(_RESTARTS):
            await asyncio.sleep(attempt * _RESTART_PAUSE_S)
            try:
                return await self.start()
            except (RametError, OSError) as error:
                logger.warning("A restart has failed: %s", error)
        raise RunError(f"the server {self._entry.name} cannot be restarted. It had {death}")

    async def aclose(self) -> None:
        """End the present one."""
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
