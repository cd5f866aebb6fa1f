"""Lets groups that have to wait go on together, so that timing does not decide which batches they join."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

logger = logging.getLogger(__name__)


class Rounds:
    """A round starts once every member has left or waits for it. With `timeout_s` None, nobody waits.

    Otherwise a member waits only that many seconds, since the others may need what it holds.
    """

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self._tickets = count()
        self._members: set[int] = set()
        self._waiting: dict[int, asyncio.Future[None]] = {}

    @contextmanager
    def member(self) -> Iterator[int]:
        ticket = next(self._tickets)
        self._members.add(ticket)
        try:
            yield ticket
        finally:
            self._members.remove(ticket)
            self._waiting.pop(ticket, None)
            self._start()

    async def next(self, ticket: int) -> None:
        if self._timeout_s is None:
            return
        turn = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        # Not at once, or the group that arrives last would go on ahead of the others.
        asyncio.get_running_loop().call_soon(self._start)
        await asyncio.wait([turn], timeout=self._timeout_s)
        if self._waiting.pop(ticket, None):
            logger.info("A retry has waited for policy.batch_wait_s, and goes ahead. That may change the rounding.")

    def _start(self) -> None:
        if len(self._waiting) == len(self._members):
            waiting, self._waiting = self._waiting, {}
            for _, turn in sorted(waiting.items()):
                turn.set_result(None)
