"""An `Engine` on one or more vLLM servers.

No request goes to a server that has not confirmed the latest weights. One that has lost a call or been restarted is
first given them again, and the call is then repeated with its seed.

A load that needs the learner's GPU or its very tensors must not meet a learning step, so such a step holds every
server's lock.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import cycle
from typing import TypeVar

from ramet.engines.base import Request
from ramet.engines.vllm.replica import Replica, Weights
from ramet.engines.vllm.weight_sync import WeightSync
from ramet.errors import RequestFailed, RunError, Unreachable
from ramet.records import Turn
from ramet.runtime.coroutines import all_of

T = TypeVar("T")

_ATTEMPTS = 3
_PAUSE_S = 0.5
_REMEMBERED_FAMILIES = 1 << 16


class VllmEngine:
    """Without a `weight_sync`, the servers keep the weights that they have. One has `timeout_s` to come back.

    Servers that share the learner's GPUs come with `gpus_free`. It is clear while they sleep, and none may start then.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        end_ids: frozenset[int],
        weight_sync: WeightSync | None,
        timeout_s: float,
        gpus_free: asyncio.Event | None,
    ) -> None:
        self.busy_seconds = 0.0
        self._replicas = replicas
        self._end_ids = end_ids
        self._weight_sync = weight_sync
        self._timeout_s = timeout_s
        self._gpus_free = gpus_free
        self._latest: Weights | None = None
        self._round_robin = cycle(replicas)
        self._affinity: OrderedDict[int, Replica] = OrderedDict()
        self._in_flight = 0
        self._counted_until = 0.0

    async def generate(self, request: Request) -> Turn:
        if request.family not in self._affinity:
            self._affinity[request.family] = next(self._round_robin)
            if len(self._affinity) > _REMEMBERED_FAMILIES:
                self._affinity.popitem(last=False)
        self._count(1)
        # Counted as tokens come, so that a long reply is not taken for a stall.
        sample = partial(Replica.generate, request=request, end_ids=self._end_ids, on_tokens=partial(self._count, 0))
        try:
            return await self._with_retries(self._affinity[request.family], sample)
        finally:
            self._count(-1)

    async def next_token_probs(self, prompts: Sequence[tuple[int, ...]], token_ids: Sequence[int]) -> list[list[float]]:
        calls = (partial(Replica.next_token_probs, prompt=each, token_ids=token_ids) for each in prompts)
        return await all_of(self._with_retries(next(self._round_robin), call) for call in calls)

    @asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        weight_sync = self._weight_sync
        if weight_sync is None or (self._latest and self._latest.version == version):
            yield
            return
        async with self._excluding_servers(weight_sync):
            yield
            self._latest = await weight_sync.publish(version)
            if weight_sync.transfer:
                weight_sync.transfer.expect(self._replicas)
            if self._gpus_free:
                await weight_sync.source.free_memory()
        await all_of(self._with_retries(replica, self._bring_up_to_date) for replica in self._replicas)
        weight_sync.remove_old(lambda weights: any(each.uses(weights) for each in self._replicas))

    @asynccontextmanager
    async def _excluding_servers(self, weight_sync: WeightSync) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self._gpus_free and self._latest:
                sleep = partial(Replica.sleep, keep_weights=self._latest.is_adapter)
                await all_of(self._with_retries(replica, sleep) for replica in self._replicas)
                self._gpus_free.clear()
                stack.callback(self._gpus_free.set)
            if self._gpus_free or weight_sync.transfer:
                for replica in self._replicas:
                    await stack.enter_async_context(replica.lock)
            yield

    async def _with_retries(self, replica: Replica, call: Callable[[Replica], Awaitable[T]]) -> T:
        attempt = 0
        while True:
            attempt += 1
            try:
                await self._bring_up_to_date(replica)
                return await call(replica)
            except RequestFailed as error:
                replica.forget()
                if attempt == _ATTEMPTS or not isinstance(error, Unreachable):
                    raise RunError(f"sampling failed: {error}") from error
            await asyncio.sleep(attempt * _PAUSE_S)

    async def _bring_up_to_date(self, replica: Replica) -> None:
        while not self._is_ready(replica):
            async with replica.lock:
                if self._is_ready(replica):
                    return
                may_be_new = replica.holds is None
                if may_be_new:
                    await replica.wait_until_up(self._timeout_s)
                    replica.is_asleep = bool(self._gpus_free) and (await replica.get("/is_sleeping"))["is_sleeping"]
                weights = self._latest
                deaths = replica.deaths()
                if weights and self._weight_sync:
                    if may_be_new:
                        await self._weight_sync.reconnect(replica)
                    await self._weight_sync.sync(replica, weights)
                replica.confirm(weights.version if weights else 0, deaths)

    def _is_ready(self, replica: Replica) -> bool:
        return replica.holds == (self._latest.version if self._latest else 0) and not replica.is_asleep

    def _count(self, change: int) -> None:
        now = time.perf_counter()
        self.busy_seconds += (now - self._counted_until) * bool(self._in_flight)
        self._in_flight += change
        self._counted_until = now
