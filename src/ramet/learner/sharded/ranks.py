"""The ranks of a sharded learner, as the run sees them.

Every call goes to every rank, in one order. It returns once all have answered, and fails as soon as one fails or is
gone. The ranks may then be anywhere in a collective, so every later call fails in the same way.
"""

import asyncio
import hmac
import pickle
import secrets
import shutil
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, cast

from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ramet.errors import LearnerLost, RametError, RunError
from ramet.learner.base import LearnerJob
from ramet.learner.sharded.source import COPY_STEM
from ramet.learner.sharded.ticket import GREETING, Ticket
from ramet.learner.sharded.votes import ON_ANOTHER_RANK
from ramet.learner.worker import OutOfMemoryError, Profile, Share
from ramet.model.buckets import Bucket
from ramet.model.source import Gpu
from ramet.model.stored import Stored
from ramet.runtime.coroutines import cancel, within
from ramet.runtime.processes.rpc import Caller, Channel

T = TypeVar("T")

Start: TypeAlias = Callable[[Ticket, int], Awaitable[str]]
"""Runs a rank's process until it ends, and says how it has."""

_CAUSE_S = 2.0


class Started(NamedTuple):
    """What a rank says of itself once it has loaded."""

    gpus: list[Gpu]
    data_rank: int
    profile: Profile


class Ranks:
    """A learner's `Workers`, and a `WeightSource` of their weights. `calls` rises while they compute."""

    profile: Profile

    def __init__(self, job: LearnerJob) -> None:
        self.is_adapter = job.model.lora is not None
        self.gpus: list[Gpu] = []
        self.calls = 0
        self.count = job.learner.dtensor_v2_cfg.data_parallel_size
        self._data_ranks: list[int] = []
        self._size = job.learner.dtensor_v2_cfg.world_size
        self._timeout_s = job.learner.dtensor_v2_cfg.timeout_s
        self._copy = job.run_dir / "sampler"
        self._token = secrets.token_hex(16)
        self._callers: dict[int, Caller] = {}
        self._joined: asyncio.Future[None] = asyncio.Future()
        self._failure: asyncio.Future[RametError] = asyncio.Future()

    @classmethod
    @asynccontextmanager
    async def running(cls, job: LearnerJob, host: str, start: Start) -> AsyncIterator[Self]:
        """`host` is the address at which the ranks reach this machine."""
        ranks = cls(job)
        timeout_s = ranks._timeout_s
        async with AsyncExitStack() as stack:
            stack.callback(shutil.rmtree, ranks._copy, ignore_errors=True)
            server = await asyncio.start_server(ranks._admit, host, 0, backlog=4096)
            stack.callback(server.close)
            ticket = Ticket(host, server.sockets[0].getsockname()[1], ranks._token)
            lives = [asyncio.create_task(ranks._live(rank, start(ticket, rank))) for rank in range(ranks._size)]
            stack.push_async_callback(cancel, lives)
            stack.callback(ranks._hang_up)
            store = _store_at(host)
            try:
                await within(timeout_s, ranks._unless_failed(ranks._joined))
                server.close()
                await ranks._start(job, store.port)
            except TimeoutError as error:
                absent = sorted(set(range(ranks._size)) - ranks._callers.keys())
                raise RunError(f"the learner's ranks {absent} did not start within {timeout_s:g} s") from error
            except LearnerLost as error:
                raise RunError(f"the learner could not start: {error}") from None
            yield ranks
            with suppress(RametError):
                await ranks._ask("dismiss")

    async def each(self, method: Callable[..., Awaitable[T]], shares: Sequence[list[Share]], *others: Any) -> list[T]:
        """Ranks that split the same trees get the same shares, and have the same result."""
        requests = [pickle.dumps(("each", (method, [own], *others), {})) for own in shares]
        answers = await self._send([requests[data_rank] for data_rank in self._data_ranks])
        if isinstance(answers[0], OutOfMemoryError):
            rank = next(rank for rank, error in enumerate(answers) if ON_ANOTHER_RANK not in str(error))
            raise OutOfMemoryError(f"rank {rank}: {answers[rank]}")
        return [answers[self._data_ranks.index(data_rank)][0] for data_rank in range(self.count)]

    async def save(self, folder: Path, *, optimizer: bool) -> None:
        await self._ask("save", folder, optimizer=optimizer)

    async def write(self, folder: Path) -> None:
        await self._ask("write", folder)

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return list(await self._ask("logprobs", token_ids))

    async def buckets(self) -> list[Bucket]:
        return list(await self._ask("buckets"))

    async def use_bucket(self, bucket: Bucket, consumer: Callable[[Tensor], T], ranks: Sequence[int]) -> list[T]:
        return cast(list[T], await self._lend("use_bucket", bucket, consumer, ranks))

    async def call(self, function: Callable[[], T]) -> T:
        return cast(T, await self._lend("call", function))

    async def free_memory(self) -> None:
        await self._ask("free_memory")

    async def snapshot(self) -> Mapping[str, Tensor]:
        """As `Policy.snapshot`. It holds until the next one."""
        shutil.rmtree(self._copy, ignore_errors=True)
        await self._ask("write_copy", self._copy)
        return Stored(self._copy, COPY_STEM)

    async def _start(self, job: LearnerJob, store_port: int) -> None:
        started: list[Started] = await self._ask_all("start", job, store_port)
        self.gpus = [gpu for rank in started for gpu in rank.gpus]
        self.profile = started[0].profile
        self._data_ranks = [rank.data_rank for rank in started]

    async def _ask(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        return (await self._ask_all(method, *arguments, **keywords))[0]

    async def _lend(self, method: str, *arguments: Any) -> object:
        """Ranks run a function of the caller's. Its error is raised here, and does not count against them."""
        result, error = await self._ask(method, *arguments)
        if error is not None:
            raise error
        return result

    async def _ask_all(self, method: str, *arguments: Any, **keywords: Any) -> list[Any]:
        return await self._send([pickle.dumps((method, arguments, keywords))] * self._size)

    async def _send(self, requests: list[bytes]) -> list[Any]:
        if self._failure.done():
            raise self._failure.result()
        calls = [self._callers[rank].call(request) for rank, request in enumerate(requests)]
        answers = await self._unless_failed(asyncio.gather(*calls))
        if any(isinstance(answer, RametError) for answer in answers):
            raise await asyncio.shield(self._failure)
        return answers

    async def _unless_failed(self, result: "asyncio.Future[T]") -> T:
        """Cancelling this cancels no call, since the ranks must stay in step."""
        waited: list[asyncio.Future[Any]] = [result, self._failure]
        await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
        if self._failure.done():
            raise self._failure.result()
        return result.result()

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(TimeoutError, asyncio.IncompleteReadError, OSError):
            token, rank = GREETING.unpack(await within(60, reader.readexactly(GREETING.size)))
            if hmac.compare_digest(token, self._token.encode()):
                await self._listen(rank, Channel(reader, writer))
        writer.close()

    async def _listen(self, rank: int, channel: Channel) -> None:
        self._callers[rank] = Caller(channel)
        if len(self._callers) == self._size:
            self._joined.set_result(None)
        silence = LearnerLost(f"rank {rank} of the learner has been silent for {self._timeout_s:g} s")
        set_alarm = partial(asyncio.get_running_loop().call_later, self._timeout_s, self._fail, silence)
        alarm = set_alarm()
        async for answer, calls in self._callers[rank].listen():
            alarm.cancel()
            alarm = set_alarm()
            self.calls = max(self.calls, calls)
            if isinstance(answer, RametError):
                self._fail(answer, 2 * _CAUSE_S if isinstance(answer, LearnerLost) else 0)
        alarm.cancel()
        self._fail(LearnerLost(f"rank {rank} of the learner has died"), _CAUSE_S)

    async def _live(self, rank: int, life: Awaitable[str]) -> None:
        self._fail(LearnerLost(f"rank {rank} of the learner {await life}"))

    def _fail(self, failure: RametError, after_s: float = 0) -> None:
        """One fault shows in many ways. Those that tell less wait, so that the one that names the cause comes first."""
        if after_s:
            asyncio.get_running_loop().call_later(after_s, self._fail, failure)
        elif not self._failure.done():
            self._failure.set_result(failure)

    def _hang_up(self) -> None:
        for caller in self._callers.values():
            caller.channel.writer.transport.abort()


def _store_at(host: str) -> Any:
    """Where the ranks meet. Left to itself, it would listen on every interface."""
    listener = socket.create_server((host, 0), backlog=4096)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
