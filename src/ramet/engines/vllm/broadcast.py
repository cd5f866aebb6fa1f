"""A transport for servers on other GPUs than the learner's first: NCCL, with one broadcast for each bucket.

Each server has a group of its own with the learner's first rank. In a common one, a server that died would leave the
others in a broadcast that vLLM cannot abort.
"""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor

from ramet.engines.vllm.nccl import Nccl, use_library
from ramet.engines.vllm.replica import Replica
from ramet.engines.vllm.transfer import update_info
from ramet.errors import RametError, RunError, Unreachable, describe
from ramet.model.buckets import Bucket
from ramet.model.source import WeightSource

Failures: TypeAlias = dict[bytes, str]
"""What has gone wrong with a broadcast, by group."""

_LONGEST_CALL_S = 120

_GROUPS: dict[bytes, Nccl] = {}
"""The open groups, which exist only in the learner's first process."""


class Broadcast:
    """The servers' NCCL library is the one that is named, or else that of their `venv`, if that is known."""

    def __init__(self, source: WeightSource, timeout_s: float, library: str | None, venv: Path | None) -> None:
        self._source = source
        self._use_library = partial(use_library, library, venv)
        self._timeout_s = min(timeout_s, _LONGEST_CALL_S)
        self._groups: dict[Replica, bytes] = {}

    async def connect(self, replica: Replica, bucket_bytes: int) -> None:
        size = 1 + (await replica.get("/get_world_size"))["world_size"]
        await self._source.call(self._use_library)  # Only now, as a venv is built when its server starts.
        group = self._groups[replica] = await self._source.call(Nccl.new_id)
        info = {"nccl_unique_id_b64": base64.b64encode(group).decode(), "rank_offset": 1, "world_size": size}
        # vLLM expects a second broadcast only for tensors beyond this size, so a bucket is always one.
        info |= {"packed": True, "packed_buffer_size_bytes": bucket_bytes}
        join = partial(Nccl, group, size, self._source.gpus[0].name, self._timeout_s)
        await _both(
            replica.post("/init_weight_transfer_engine", init_info=info),
            self._source.call(partial(_enter, group, join)),
            f"no NCCL group could be formed with {replica.name}",
        )

    def offer(self, replicas: Sequence[Replica]) -> tuple[Sequence[int], Callable[[Tensor], Failures]]:
        return [0], partial(_send, [self._groups[replica] for replica in replicas])

    async def deliver(self, replica: Replica, bucket: Bucket, offered: Awaitable[list[Failures]]) -> None:
        async def failure() -> str | None:
            (failures,) = await offered
            return failures.get(self._groups[replica])

        request = replica.post("/update_weights", update_info=update_info(bucket))
        await _both(request, failure(), f"the weights could not be sent to {replica.name}")

    async def disconnect(self, replica: Replica) -> None:
        if replica in self._groups:
            await self._source.call(partial(_leave, self._groups.pop(replica)))

    async def close(self) -> None:
        with suppress(RametError):  # A learner that has died took its groups with it.
            for replica in list(self._groups):
                await self.disconnect(replica)


async def _both(server: Awaitable[Any], learner: Awaitable[str | None], complaint: str) -> None:
    """Each waits for the other. The learner's side is never cut short, since its other ranks take part."""
    request = asyncio.ensure_future(server)
    try:
        failure = await learner
        if not failure:
            await request
            return
        refusal = request.exception() if request.done() else None
        if isinstance(refusal, RunError):
            raise refusal
        raise Unreachable(f"{complaint}: {failure}" + (f"; {refusal}" if refusal else ""))
    finally:
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)


# These run in the learner. They return a failure, because it is the server's, and the learner is to go on.


def _enter(group: bytes, join: Callable[[], Nccl]) -> str | None:
    try:
        _GROUPS[group] = join()
    except Exception as error:
        return describe(error)
    return None


def _send(groups: Sequence[bytes], packed: Tensor) -> Failures:
    failures = {}
    for group in groups:
        try:
            _GROUPS[group].send(packed)
        except Exception as error:
            failures[group] = describe(error)
    return failures


def _leave(group: bytes) -> None:
    if group in _GROUPS:
        _GROUPS.pop(group).close()
