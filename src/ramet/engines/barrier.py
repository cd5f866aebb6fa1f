"""Makes the engine's batches independent of timing.

Batch shapes change rounding, so a seed decides a run only if the batches are always the same. The barrier holds
model calls back until every open episode has one waiting, and then lets them through sorted. Scoring is never waited
for, because an episode is closed before it is scored.
"""

import asyncio
import logging
from itertools import count

from ramet.engines.base import Engine, Request
from ramet.records import Turn

logger = logging.getLogger(__name__)


class BatchBarrier:
    """With `timeout_s` None, calls go straight through.

    Otherwise it is how many seconds the engine may idle while calls wait. After that the barrier is lifted for good,
    since the episodes that it waits for may themselves be waiting for the ones that it holds.
    """

    def __init__(self, engine: Engine, timeout_s: float | None) -> None:
        self.engine = engine
        self._timeout_s = timeout_s
        self._tickets = count()
        self._open: set[int] = set()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._sampling = 0
        self._next_check: asyncio.Handle | None = None

    def open(self) -> int:
        """Announce an episode. The ticket is its place in every batch."""
        ticket = next(self._tickets)
        self._open.add(ticket)
        return ticket

    def reopen(self, ticket: int) -> None:
        self._open.add(ticket)

    def close(self, ticket: int) -> None:
        self._open.discard(ticket)
        self._changed()

    async def generate(self, ticket: int | None, request: Request) -> Turn:
        """A call without a ticket is never held."""
        if self._timeout_s is not None and ticket is not None:
            turn = self._waiting[ticket] = asyncio.get_running_loop().create_future()
            self._changed()
            try:
                await turn
            finally:
                self._waiting.pop(ticket, None)
        self._sampling += 1
        try:
            return await self.engine.generate(request)
        finally:
            self._sampling -= 1
            self._changed()

    def _changed(self) -> None:
        # Checked in the loop's next pass, by when the groups that started together have all opened their episodes.
        if self._next_check is not None:
            self._next_check.cancel()
        self._next_check = asyncio.get_running_loop().call_soon(self._check) if self._waiting else None

    def _check(self) -> None:
        if self._sampling or self._timeout_s is None:
            return
        if self._open <= self._waiting.keys():
            self._let_through()
        else:
            self._next_check = asyncio.get_running_loop().call_later(self._timeout_s, self._give_up)

    def _give_up(self) -> None:
        logger.warning(
            "%d episodes kept a batch waiting for %g s, so batches now form as calls arrive and the seed no longer "
            "decides the rounding. If episodes are slow, raise policy.batch_wait_s. If they wait for each other, set "
            "deterministic: false.",
            len(self._open - self._waiting.keys()),
            self._timeout_s,
        )
        self._timeout_s = None
        self._let_through()

    def _let_through(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for _, turn in sorted(waiting.items()):
            if not turn.cancelled():
                turn.set_result(None)
