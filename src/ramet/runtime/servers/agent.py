"""Hosts servers for a run on any node, and sends the run a heartbeat with their state and their log lines.

Nodes therefore need no shared disk. An agent stops its servers once the run no longer answers.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TypeVar

from ramet.errors import RequestFailed, RunError, Unreachable
from ramet.runtime.coroutines import all_of, within
from ramet.runtime.processes.child import Output
from ramet.runtime.servers.launcher import Fleet

T = TypeVar("T")

_MAX_UNSENT_LINES = 100_000
_LINES_PER_REPORT = 1000


class Orphaned(RunError):
    """The run has gone."""


class NodeAgent(ABC):
    """Setting `news` sends the next report at once. `name` is the log that takes the agent's own lines."""

    def __init__(self, name: str, period_s: float, max_misses: int, longest_line: int | None = None) -> None:
        self.fleet = Fleet()
        self.news = asyncio.Event()
        self._name = name
        self._period_s = period_s
        self._max_misses = max_misses
        self._longest_line = longest_line
        self._unsent: deque[tuple[str, str]] = deque()
        self._dropped = 0
        self._sending: asyncio.Task[None] | None = None

    @abstractmethod
    async def serve(self) -> None:
        """Run the servers until one of them cannot be restarted."""

    @abstractmethod
    async def report(self, lines: list[tuple[str, str]], failure: Exception | None) -> None:
        """Send one report. Each line comes with its server's name, and is sent again if this raises."""

    async def host(self) -> None:
        """Raises the servers' failure, `Orphaned`, or `RequestFailed` if the run has replaced this agent."""
        failure = None
        try:
            await all_of([self.serve(), self._keep_reporting()])
        except Exception as error:
            failure = error
            raise
        finally:
            with suppress(RequestFailed, TimeoutError):  # An agent that is told to stop has only its grace period.
                await within(30 if failure else 3, self._report_last(failure))

    def output(self, name: str) -> Output:
        return Output(name, quiet=True, forward=partial(self._queue, name))

    async def until_answered(self, send: Callable[[], Awaitable[T]]) -> T:
        """Attempts are counted, not timed, so a run that is only busy has far longer than one that has gone."""
        for _ in range(self._max_misses):
            try:
                return await send()
            except RequestFailed as error:
                # After a 401, the run's port belongs to another server.
                if not isinstance(error, Unreachable) and error.status != 401:
                    raise
            await asyncio.sleep(self._period_s)
        raise Orphaned("the run no longer answers")

    def _queue(self, name: str, lines: Sequence[str]) -> None:
        kept = lines[: max(0, _MAX_UNSENT_LINES - len(self._unsent))]
        self._unsent += ((name, line[: self._longest_line]) for line in kept)
        self._dropped += len(lines) - len(kept)
        if len(self._unsent) >= _LINES_PER_REPORT:
            self.news.set()

    async def _keep_reporting(self) -> None:
        while True:
            self.news.clear()
            await self.until_answered(self._send_shielded)
            with suppress(TimeoutError):
                await within(self._period_s, self.news.wait())

    async def _send_shielded(self) -> None:
        """A report that was cancelled may have arrived, and the last one would then repeat its lines."""
        self._sending = asyncio.create_task(self._send_report())
        await asyncio.shield(self._sending)

    async def _report_last(self, failure: Exception | None) -> None:
        if self._sending is not None and not self._sending.done():
            with suppress(RequestFailed):
                await self._sending
        while len(self._unsent) > _LINES_PER_REPORT:
            await self._send_report()
        await self._send_report(failure)

    async def _send_report(self, failure: Exception | None = None) -> None:
        if self._dropped:
            self._unsent.append((self._name, f"{self._dropped} lines were dropped, as the run did not take them."))
            self._dropped = 0
        lines = list(islice(self._unsent, _LINES_PER_REPORT))
        await self.report(lines, failure)
        for _ in lines:
            self._unsent.popleft()
        if self._unsent:
            self.news.set()
