"""An `Engine` on one or more vLLM servers.

No request goes to a server that has not confirmed the latest weights. One that has lost a call or been restarted is
first given them again, and the call is then repeated with its seed.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import cycle
from typing import TypeVar

from ramet.engines.base import Request
from ramet.engines.vllm.publisher import Publisher
from ramet.engines.vllm.replica import Replica, Weights
from ramet.errors import NotScored, RunError
from ramet.loops import all_of
from ramet.records import Turn
from ramet.web.client import Unreachable

T = TypeVar("T")

_ATTEMPTS, _PAUSE_S = 3, 0.5
_REMEMBERED_FAMILIES = 1 << 16


class VllmEngine:
    """Without a `publisher`, the servers keep the weights that they have. `patience_s` is for one to come back."""

    def __init__(
        self, replicas: Sequence[Replica], end_ids: frozenset[int], publisher: Publisher | None, patience_s: float
    ) -> None:
        self.busy_seconds = 0.0
        self._replicas = replicas
        self._end_ids = end_ids
        self._publisher = publisher
        self._patience_s = patience_s
        self._latest: Weights | None = None
        self._turns = cycle(replicas)
        self._homes: OrderedDict[int, Replica] = OrderedDict()
        self._in_flight = 0
        self._counted_until = 0.0

    async def generate(self, request: Request) -> Turn:
        if request.family not in self._homes:
            self._homes[request.family] = next(self._turns)
            if len(self._homes) > _REMEMBERED_FAMILIES:
                self._homes.popitem(last=False)
        self._count(1)
        try:
            return await self._on(self._homes[request.family], lambda each: each.generate(request, self._end_ids))
        finally:
            self._count(-1)

    async def chances(self, prompts: Sequence[tuple[int, ...]], token_ids: Sequence[int]) -> list[list[float]]:
        def weigh(prompt: tuple[int, ...]) -> Awaitable[list[float]]:
            return self._on(next(self._turns), lambda replica: replica.chances(prompt, token_ids))

        return await all_of(map(weigh, prompts))

    @asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        yield
        if self._publisher is not None and (self._latest is None or self._latest.version != version):
            self._latest = await self._publisher.write(version)
            await all_of(self._on(replica, _nothing) for replica in self._replicas)
            self._publisher.remove_old(lambda weights: any(each.uses(weights) for each in self._replicas))

    async def _on(self, replica: Replica, call: Callable[[Replica], Awaitable[T]]) -> T:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                await self._bring_up_to_date(replica)
                return await call(replica)
            except NotScored as error:
                replica.forget()
                if attempt == _ATTEMPTS or not isinstance(error, Unreachable):
                    raise RunError(f"sampling failed: {error}") from error
            await asyncio.sleep(attempt * _PAUSE_S)
        raise AssertionError

    async def _bring_up_to_date(self, replica: Replica) -> None:
        while replica.holds != (self._latest.version if self._latest else 0):
            async with replica.lock:
                weights = self._latest
                if replica.holds == (version := weights.version if weights else 0):
                    return
                if unknown := replica.holds is None:
                    await replica.wait_until_up(self._patience_s)
                if weights and self._publisher:
                    if unknown:
                        await self._publisher.meet(replica, version)
                    await replica.load(weights)
                    await self._publisher.check(replica, version)
                replica.confirm(version)

    def _count(self, change: int) -> None:
        now = time.perf_counter()
        self.busy_seconds += (now - self._counted_until) * bool(self._in_flight)
        self._in_flight, self._counted_until = self._in_flight + change, now


async def _nothing(_: Replica) -> None:
    return
