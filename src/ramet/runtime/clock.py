"""Deadlines that count only the time for which an environment is to blame."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar

from ramet.errors import Overdue

_running: ContextVar[tuple[tuple["Clock", asyncio.Timeout], ...]] = ContextVar("deadlines", default=())


class Clock:
    """Its timeouts are paused during any wait, such as one for the model, and start anew after the last."""

    def __init__(self) -> None:
        self.waits = 0
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._held: list[asyncio.Timeout] = []

    @asynccontextmanager
    async def limit(self, seconds: float | None, complaint: str) -> AsyncIterator[None]:
        deadline = asyncio.timeout(None if self.waits else seconds)
        outer = _running.get()
        _running.set((*outer, (self, deadline)))
        try:
            async with deadline:
                if seconds is not None:
                    self._deadlines[deadline] = seconds
                yield
        except TimeoutError as error:
            if deadline.expired():
                raise Overdue(f"{complaint} ({seconds:g} s)") from error
            raise
        finally:
            self._deadlines.pop(deadline, None)
            _running.set(outer)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.waits += 1
        if self.waits == 1:
            self._restart(*self._deadlines)
        try:
            yield
        finally:
            self.waits -= 1
            if not self.waits:
                self._restart(*self._deadlines)

    @contextmanager
    def holding(self, deadline: asyncio.Timeout) -> Iterator[None]:
        """Pause this deadline alone."""
        self._held.append(deadline)
        self._restart(deadline)
        try:
            yield
        finally:
            self._held.remove(deadline)
            self._restart(deadline)

    def _restart(self, *deadlines: asyncio.Timeout) -> None:
        for deadline in deadlines:
            if deadline in self._deadlines and not deadline.expired():
                is_paused = self.waits or deadline in self._held
                end = asyncio.get_running_loop().time() + self._deadlines[deadline]
                deadline.reschedule(None if is_paused else end)


@contextmanager
def deadlines_paused() -> Iterator[None]:
    """Pause the caller's timeouts. Its siblings' go on, since it may be waiting for what a hung one holds."""
    with ExitStack() as stack:
        for clock, deadline in _running.get():
            stack.enter_context(clock.holding(deadline))
        yield
