"""Whether a group's failed rollouts get another attempt, and when."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from ramet.records import Completion
from ramet.rollout.rounds import Rounds
from ramet.rollout.settings import FailureSettings


class Retries:
    """`recovered` returns once no server is being restarted, so that no attempt is spent on one.

    If `batch_wait_s` is given, retries start in `Rounds` with that timeout.
    """

    def __init__(
        self,
        settings: FailureSettings,
        *,
        batch_wait_s: float | None = None,
        recovered: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.settings = settings
        self.batch_wait_s = batch_wait_s
        self._recovered = recovered
        self._rounds = Rounds(batch_wait_s)

    @contextmanager
    def budget(self, infra_attempts: int | None = None) -> Iterator["Budget"]:
        """`infra_attempts` replaces the setting."""
        with self._rounds.member() as ticket:
            attempts = infra_attempts or self.settings.max_infra_attempts_per_prompt
            yield Budget(self, attempts, partial(self._rounds.next, ticket))

    async def back_off(self, earlier_waits: int) -> None:
        doubled = self.settings.backoff_base_s * 2 ** min(earlier_waits, 64)
        await asyncio.sleep(min(doubled, self.settings.max_backoff_s))
        if self._recovered is not None:
            await self._recovered()


class Budget:
    """One group's attempts. An attempt that met any outage is charged to the infrastructure, others to the data."""

    def __init__(self, retries: Retries, infra_attempts: int, next_round: Callable[[], Awaitable[None]]) -> None:
        self.spent: Counter[str] = Counter()
        self._retries = retries
        self._infra_attempts = infra_attempts
        self._next_round = next_round
        self._outage = False

    def allows_another(self, completions: Iterable[Completion]) -> bool:
        faults = {completion.fault for completion in completions}
        self._outage = "infrastructure" in faults
        kind = "infrastructure" if self._outage else "data"
        limit = self._infra_attempts if self._outage else self._retries.settings.max_data_attempts_per_prompt
        allowed = kind in faults and self.spent[kind] + 1 < limit
        if allowed:
            self.spent[kind] += 1
        return allowed

    async def wait(self) -> None:
        if self._outage:
            await self._retries.back_off(self.spent["infrastructure"] - 1)
        await self._next_round()
