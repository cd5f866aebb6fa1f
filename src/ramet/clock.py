"""Deadlines that count only the time for which an environment is to blame."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from ramet.errors import Outage


class Clock:
    """Its deadlines stand still during any wait, such as one for the model, and start anew after the last."""

    def __init__(self) -> None:
        self.waits = 0
        self._deadlines: dict[asyncio.Timeout, float] = {}

    @asynccontextmanager
    async def limit(self, seconds: float | None, complaint: str) -> AsyncIterator[None]:
        deadline = asyncio.timeout(None if self.waits else seconds)
        try:
            async with deadline:
                if seconds is not None:
                    self._deadlines[deadline] = seconds
                yield
        except TimeoutError as error:
            if deadline.expired():
                raise Outage(f"{complaint} ({seconds:g} s)") from error
            raise
        finally:
            self._deadlines.pop(deadline, None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.waits += 1
        if self.waits == 1:
            self._reschedule()
        try:
            yield
        finally:
            self.waits -= 1
            if not self.waits:
                self._reschedule()

    def _reschedule(self) -> None:
        now = asyncio.get_running_loop().time()
        for deadline, seconds in self._deadlines.items():
            if not deadline.expired():
                deadline.reschedule(None if self.waits else now + seconds)
