"""Whether a group's failed rollouts get another attempt, and when."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count

from ramet.records import Completion
from ramet.rollout.settings import FailureSettings

logger = logging.getLogger(__name__)


async def _at_once() -> None:
    return


class Retries:
    """`recovered` returns once no server is being restarted, so that no attempt is spent on one.

    With `patience`, retries start together, once every running group has finished or waits for one, so that timing does
    not decide which batches they join. They wait only that many seconds, since the others may need what they hold.
    """

    def __init__(
        self,
        settings: FailureSettings,
        *,
        patience: float | None = None,
        recovered: Callable[[], Awaitable[None]] = _at_once,
    ) -> None:
        self.settings = settings
        self.recovered = recovered
        self._patience = patience
        self._tickets = count()
        self._running: set[int] = set()
        self._waiting: dict[int, asyncio.Future[None]] = {}

    @contextmanager
    def budget(self) -> Iterator["Budget"]:
        self._running.add(ticket := next(self._tickets))
        try:
            yield Budget(self, ticket)
        finally:
            self._running.remove(ticket)
            self._waiting.pop(ticket, None)
            self._start_round()

    async def next_round(self, ticket: int) -> None:
        if self._patience is None:
            return
        turn = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        # Not at once, or the group that arrives last would go on ahead of the others.
        asyncio.get_running_loop().call_soon(self._start_round)
        await asyncio.wait([turn], timeout=self._patience)
        if self._waiting.pop(ticket, None):
            logger.info("A retry has waited for policy.batch_wait_s, and goes ahead. That may change the rounding.")

    def _start_round(self) -> None:
        if len(self._waiting) == len(self._running):
            waiting, self._waiting = self._waiting, {}
            for _, turn in sorted(waiting.items()):
                turn.set_result(None)


class Budget:
    """One group's attempts. One that met any outage is charged to the infrastructure, and else to the data."""

    def __init__(self, retries: Retries, ticket: int) -> None:
        self.spent: Counter[str] = Counter()
        self._retries = retries
        self._ticket = ticket
        self._outage = False

    def allows_another(self, completions: Iterable[Completion]) -> bool:
        settings, faults = self._retries.settings, {completion.fault for completion in completions}
        self._outage = "infrastructure" in faults
        kind = "infrastructure" if self._outage else "data"
        limit = settings.max_infra_attempts_per_prompt if self._outage else settings.max_data_attempts_per_prompt
        if allowed := kind in faults and self.spent[kind] + 1 < limit:
            self.spent[kind] += 1
        return allowed

    async def wait(self) -> None:
        settings = self._retries.settings
        if self._outage:
            doublings = min(self.spent["infrastructure"] - 1, 64)
            await asyncio.sleep(min(settings.backoff_base_s * 2**doublings, settings.max_backoff_s))
            await self._retries.recovered()
        await self._retries.next_round(self._ticket)
