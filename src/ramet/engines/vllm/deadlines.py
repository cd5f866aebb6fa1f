"""The deadlines of one server's requests, which count silence and not length.

A server that is full serves requests in their order, so one that waits or is preempted is silent without being hung.
Tokens for the requests ahead of it therefore count as its own progress. Those are finitely many, so every wait ends.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from ramet.errors import Unreachable


@dataclass(slots=True, eq=False)
class _Request:
    started: float
    heard: float = -math.inf
    """When its own last tokens came."""
    excused: float = -math.inf
    """When the last ones came for a request that was ahead of it, and has ended."""

    def hear(self) -> None:
        self.heard = time.monotonic()


class Deadlines:
    def __init__(self, server: str, timeout_s: float) -> None:
        self._server = server
        self._timeout_s = timeout_s
        self._open: set[_Request] = set()
        self._resumed = -math.inf
        self._is_paused = False

    @asynccontextmanager
    async def request(self) -> AsyncIterator[Callable[[], None]]:
        """Gives what to call whenever tokens come. Raises `Unreachable` once the request is hung."""
        request = _Request(time.monotonic())
        try:
            async with asyncio.timeout(None) as limit:
                self._open.add(request)
                watcher = asyncio.create_task(self._expire(request, limit))
                try:
                    yield request.hear
                finally:
                    watcher.cancel()
                    self._close(request)
        except TimeoutError as error:
            raise Unreachable(f"{self._server} gave no token for {self._timeout_s:g} s") from error

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause all timeouts during a weight sync, which has a timeout of its own."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self._resumed = time.monotonic()

    async def _expire(self, request: _Request, limit: asyncio.Timeout) -> None:
        silence = 0.0
        while silence < self._timeout_s:
            await asyncio.sleep(self._timeout_s - silence)
            silence = self._silence(request)
        limit.reschedule(0)

    def _silence(self, request: _Request) -> float:
        if self._is_paused:
            return 0.0
        ahead = (each.heard for each in self._open if self._may_be_ahead(each, request))
        return time.monotonic() - max(request.started, request.excused, self._resumed, *ahead)

    def _close(self, request: _Request) -> None:
        self._open.remove(request)
        for each in self._open:
            if self._may_be_ahead(request, each):
                each.excused = max(each.excused, request.heard)

    def _may_be_ahead(self, first: _Request, second: _Request) -> bool:
        """Requests that are sent close together arrive in any order."""
        return first.started < second.started + self._timeout_s
