"""Calls into the code host, which is started again if it is lost.

The call that has hung or crashed the host is named, and is not made again. A call that had not begun is sent to the new
host. If several were scoring, each is made again alone, which shows whose fault it was. The episode of any other is
played again. So is every episode for which the lost host may have held state.
"""

import asyncio
import logging
import pickle
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from itertools import count
from math import inf
from queue import SimpleQueue
from typing import Any, TypeAlias

from ramet.envs.base import Episode
from ramet.envs.host import worker
from ramet.envs.host.process import HostCall, HostFailure, HostProcess
from ramet.envs.host.sessions import SESSION, HostSession
from ramet.envs.host.wire import Event, Limit, unpacked
from ramet.errors import NotScored, Outage
from ramet.runtime.clock import deadlines_paused
from ramet.runtime.coroutines import cancel, within
from ramet.runtime.references import LoadError

logger = logging.getLogger(__name__)

Operation: TypeAlias = Callable[..., Awaitable[Any]]

_RELOAD_TIMEOUT_S = 1800
_PING_TIMEOUT_S = 3


class CodeHost:
    """It starts with the first code that is loaded."""

    def __init__(self) -> None:
        self._process: HostProcess | None = None
        self._loads: list[tuple[Any, ...]] = []
        self._keys = count()
        self._alone = asyncio.Lock()
        self._scoring: set[asyncio.Future[None]] = set()
        self._suspects: set[int] = set()

    @property
    def process(self) -> HostProcess:
        if self._process is None or self._process.failure is not None:
            if self._process is not None:
                logger.warning("The environments' code is loaded again, because %s.", self._process.failure)
            self._process = HostProcess()
            for arguments in self._loads:
                self._process.start_call(HostCall(Limit("", _RELOAD_TIMEOUT_S), lambda _: None), worker.load, arguments)
        return self._process

    def load(self, key: str, reference: str, build: Callable[..., Any], *arguments: Any) -> tuple[int, Any]:
        """The handle of what `build` has made in the host, and its description."""
        handle = next(self._keys)
        load = (handle, key, reference, build, *arguments)
        try:
            description = self.call_blocking(Limit(reference, inf), worker.load, *load)
        except Outage as error:
            raise LoadError(f"{key}: loading {reference} failed: {error}") from error
        self._loads.append(load)
        return handle, description

    def call_blocking(self, limit: Limit, operation: Operation, *arguments: Any) -> Any:
        events: SimpleQueue[Event] = SimpleQueue()
        self.process.start_call(HostCall(limit, events.put), operation, arguments)
        while True:
            kind, payload = events.get()
            if kind == "done":
                return unpacked(payload)
            if kind == "lost":
                raise Outage(str(payload))

    async def call(self, limit: Limit, operation: Operation, *arguments: Any, answer: Operation | None = None) -> Any:
        """The caller's timeouts apply once the call runs. `answer` replies to what the host asks meanwhile."""
        while True:
            call, outcome = await self._exchange(limit, operation, arguments, answer, scores=False)
            if not isinstance(outcome, HostFailure):
                return unpacked(outcome)
            if call.is_running or not outcome.suspects:
                raise outcome.error_for(call, str(outcome))

    async def score(
        self,
        limit: Limit,
        operation: Operation,
        *arguments: Any,
        answer: Operation | None = None,
        seed: int | None = None,
    ) -> Any:
        """Only `limit` applies. A suspect is recognised by its episode's `seed` after it has been played again."""
        is_suspect = seed in self._suspects
        with deadlines_paused():
            while True:
                async with AsyncExitStack() as stack:
                    await self._enter(stack, alone=is_suspect)
                    call, outcome = await self._exchange(limit, operation, arguments, answer, scores=True)
                if not isinstance(outcome, HostFailure):
                    return unpacked(outcome)
                if outcome.suspects in ([], [call]) or (is_suspect and call in outcome.suspects):
                    raise outcome.error_for(call, str(outcome))
                is_suspect = is_suspect or call in outcome.suspects
                if is_suspect and seed is not None:
                    self._suspects.add(seed)

    async def call_to_close(self, limit: Limit, operation: Operation, *arguments: Any) -> None:
        """The call is skipped if the host is lost or stuck, or else Ctrl-C would wait for a timeout."""
        if self._process is None or self._process.failure is not None:
            return
        try:
            await within(_PING_TIMEOUT_S, self.call(limit, worker.ping))
        except (TimeoutError, NotScored):
            return
        await self.call(limit, operation, *arguments)

    def session(self, episode: Episode) -> HostSession:
        if SESSION not in episode.state:
            key = next(self._keys)
            episode.state[SESSION] = HostSession(key)
            weakref.finalize(episode.state[SESSION], self._forget, key).atexit = False
        session: HostSession = episode.state[SESSION]
        return session

    def admit(self, episode: Episode) -> HostSession:
        """From now on, the episode cannot be scored without the present process."""
        session = self.session(episode)
        session.process = session.process or self.process
        return session

    async def close(self) -> None:
        if self._process is not None:
            await asyncio.to_thread(self._process.close)

    def _forget(self, key: int) -> None:
        if self._process is not None:
            self._process.send("forget", key)

    async def _enter(self, stack: AsyncExitStack, *, alone: bool) -> None:
        """Wait until this call may score, and count it as scoring until `stack` closes."""
        if alone:
            await stack.enter_async_context(self._alone)
            if self._scoring:
                await asyncio.wait(self._scoring)
            return
        async with self._alone:
            ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._scoring.add(ended)
        stack.callback(self._scoring.remove, ended)
        stack.callback(ended.set_result, None)

    async def _exchange(
        self, limit: Limit, operation: Operation, arguments: tuple[Any, ...], answer: Operation | None, *, scores: bool
    ) -> tuple[HostCall, bytes | HostFailure]:
        loop = asyncio.get_running_loop()
        process = self.process
        events: asyncio.Queue[Event] = asyncio.Queue()

        def deliver(event: Event) -> None:
            if not scores or event[0] not in ("running", "waiting"):
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(events.put_nowait, event)

        call = HostCall(limit, deliver, scores)
        number = process.start_call(call, operation, arguments)
        try:
            return call, await _follow(process, events, answer)
        except asyncio.CancelledError:
            process.send("cancel", number)
            raise


async def _follow(process: HostProcess, events: asyncio.Queue[Event], answer: Operation | None) -> bytes | HostFailure:
    """The caller's deadlines are paused until the call runs, and whenever it waits for a thread."""
    replies: dict[int, asyncio.Task[None]] = {}
    pause = ExitStack()
    waits = 1
    pause.enter_context(deadlines_paused())
    try:
        while True:
            kind, payload = await events.get()
            if kind == "running":
                waits -= 1
                if not waits:
                    pause.close()
            elif kind == "waiting":
                waits += 1
                pause.enter_context(deadlines_paused())
            elif kind == "ask":
                assert answer is not None
                number, question = payload
                replies[number] = asyncio.create_task(_reply(process, answer, number, question))
            elif kind == "withdraw":
                replies[payload].cancel()
            else:
                outcome: bytes | HostFailure = payload
                return outcome
    finally:
        pause.close()
        await cancel(list(replies.values()))


async def _reply(process: HostProcess, answer: Operation, number: int, question: bytes) -> None:
    process.send("reply", number, pickle.dumps(await answer(*pickle.loads(question))))
