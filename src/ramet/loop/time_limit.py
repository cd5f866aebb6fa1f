"""A wall-clock budget, by which the run has to have stopped and saved."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class TimeLimit:
    """Stops the block early by the longest time that each thing which cannot be interrupted has taken so far."""

    def __init__(self, end: float | None = None) -> None:
        self.reached = False
        self._end = end
        self._reserves: dict[str, float] = {}
        self._timeout: asyncio.Timeout | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as timeout:
                self._timeout = timeout
                self._reschedule()
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            self.reached = True
        finally:
            self._timeout = None

    @contextmanager
    def reserving(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._reserves[activity] = max(self._reserves.get(activity, 0), time.monotonic() - started)
        self._reschedule()

    def _reschedule(self) -> None:
        if self._end is not None and self._timeout is not None and not self._timeout.expired():
            left = self._end - sum(self._reserves.values()) - time.monotonic()
            self._timeout.reschedule(asyncio.get_running_loop().time() + left)
