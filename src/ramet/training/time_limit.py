"""A wall-clock budget, by which the run has to have stopped and saved."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager


class TimeLimit:
    """Stops the block early by the longest time that each thing which cannot be interrupted has taken so far."""

    def __init__(self, end: float | None = None) -> None:
        self.reached = False
        self._end = end
        self.reserves: dict[str, float] = {}
        self._timeout: asyncio.Timeout | None = None

    def restore(self, reserves: Mapping[str, float]) -> None:
        """Within bounds, or one very slow save could stop every later run before its first step."""
        most = math.inf if self._end is None else max(0, self._end - time.monotonic()) / 4
        self.reserves = {activity: min(seconds, most) for activity, seconds in reserves.items()}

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
        self.reserves[activity] = max(self.reserves.get(activity, 0), time.monotonic() - started)
        self._reschedule()

    def _reschedule(self) -> None:
        if self._end is not None and self._timeout is not None and not self._timeout.expired():
            # Until a save has been timed, it is taken to last as long as learning does.
            reserves = {"saving": self.reserves.get("learning", 0)} | self.reserves
            left = self._end - sum(reserves.values()) - time.monotonic()
            self._timeout.reschedule(asyncio.get_running_loop().time() + left)
