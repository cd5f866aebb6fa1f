"""Sends the learner's weights to the servers without the disk, through vLLM's routes for a weight transfer.

The learner gathers each bucket once, for all servers that wait for it. A server that fails drops out of the transfer,
and the others go on.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from torch import Tensor

from ramet.engines.vllm.replica import Replica
from ramet.model.buckets import Bucket
from ramet.model.source import WeightSource
from ramet.runtime.coroutines import within

T = TypeVar("T")

_STRAGGLER_S = 15
"""How long paused servers wait for the others. One that comes later, as after a restart, gets a transfer of its own."""


class Transport(Protocol[T]):
    """How a packed bucket gets from the learner's GPUs to a server's."""

    async def connect(self, replica: Replica, bucket_bytes: int) -> None:
        """Prepare the server for buckets of at most this size."""

    def offer(self, replicas: Sequence[Replica]) -> tuple[Sequence[int], Callable[[Tensor], T]]:
        """The learner's side: which of its ranks take the packed bucket, and what they do with it."""

    async def deliver(self, replica: Replica, bucket: Bucket, offered: Awaitable[list[T]]) -> None:
        """A server's side. `offered` gives the results of those ranks."""

    async def disconnect(self, replica: Replica) -> None: ...


class Transfer:
    def __init__(self, source: WeightSource, transport: Transport[Any], buckets: Sequence[Bucket]) -> None:
        self._source = source
        self._transport = transport
        self._buckets = buckets
        self._connected: set[Replica] = set()
        self._expected: set[Replica] = set()
        self._all_came = asyncio.Event()
        self._waiting: list[Replica] = []
        self._failures: dict[Replica, BaseException] = {}
        self._lock = asyncio.Lock()

    def expect(self, replicas: Sequence[Replica]) -> None:
        """The next transfer waits for all of these."""
        self._expected = set(replicas)
        self._all_came.clear()

    async def send(self, replica: Replica) -> None:
        """The server must be paused."""
        try:
            if replica not in self._connected:
                await self._transport.connect(replica, max(bucket.nbytes for bucket in self._buckets))
                self._connected.add(replica)
            self._waiting.append(replica)
        finally:
            self._expected.discard(replica)
            if not self._expected:
                self._all_came.set()
        with suppress(TimeoutError):
            await within(_STRAGGLER_S, self._all_came.wait())
        async with self._lock:
            if replica in self._waiting:  # The first to get here sends to all.
                replicas, self._waiting = self._waiting, []
                await self._send_to(replicas)
        if replica in self._failures:
            raise self._failures.pop(replica)

    async def disconnect(self, replica: Replica) -> None:
        self._connected.discard(replica)
        await self._transport.disconnect(replica)

    async def _send_to(self, replicas: list[Replica]) -> None:
        replicas = await self._on_each(replicas, partial(Replica.post, path="/start_weight_update"))
        for bucket in self._buckets:
            if not replicas:
                break
            ranks, consumer = self._transport.offer(replicas)
            offered = asyncio.ensure_future(self._source.use_bucket(bucket, consumer, ranks))
            replicas = await self._on_each(replicas, partial(self._transport.deliver, bucket=bucket, offered=offered))
        await self._on_each(replicas, partial(Replica.post, path="/finish_weight_update"))

    async def _on_each(self, replicas: list[Replica], call: Callable[[Replica], Awaitable[Any]]) -> list[Replica]:
        """Returns the servers for which the call has not failed."""
        outcomes = await asyncio.gather(*map(call, replicas), return_exceptions=True)
        for replica, outcome in zip(replicas, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                self._failures[replica] = outcome
        return [replica for replica in replicas if replica not in self._failures]


def update_info(bucket: Bucket) -> dict[str, Any]:
    """A bucket's tensors, as `/update_weights` takes them."""
    names, dtypes, shapes = zip(*bucket.tensors, strict=True)
    return {"names": names, "dtype_names": dtypes, "shapes": shapes}
