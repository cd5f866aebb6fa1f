"""Pickled calls between two of a run's own processes. Whoever opens a channel must know who is at the other end.

Calls start in the order in which they were made, and those of one pass of the event loop start together. Every answer
also carries the callee's status, and a heartbeat carries that alone.
"""

import asyncio
import pickle
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any

HEADER = struct.Struct("!Q")

_CANCEL = None


async def read_pickle(reader: asyncio.StreamReader) -> Any:
    (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
    return pickle.loads(await reader.readexactly(size))


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer
        self._outbox: list[Any] = []

    def send(self, message: Any) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    async def messages(self) -> AsyncIterator[Any]:
        """Ends when the other end is gone."""
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                for message in await read_pickle(self._reader):
                    yield message

    def _flush(self) -> None:
        batch, self._outbox = self._outbox, []
        data = pickle.dumps(batch)
        if not self.writer.is_closing():
            self.writer.write(HEADER.pack(len(data)) + data)


class Caller:
    """Answers arrive only while `listen` is iterated. An error is an answer like any other."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._numbers = count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    def call(self, request: Any) -> "asyncio.Future[Any]":
        """Send the request now. Cancelling the future cancels the call in the other process."""
        number = next(self._numbers)

        def forget(answer: "asyncio.Future[Any]") -> None:
            del self._pending[number]
            if answer.cancelled():
                self.channel.send((number, _CANCEL))

        self._pending[number] = asyncio.get_running_loop().create_future()
        self._pending[number].add_done_callback(forget)
        self.channel.send((number, request))
        return self._pending[number]

    async def listen(self) -> AsyncIterator[tuple[Any, Any]]:
        """Yield each message's answer and status, until the callee is gone."""
        async for number, answer, status in self.channel.messages():
            if number in self._pending and not self._pending[number].done():
                self._pending[number].set_result(answer)
            yield answer, status

    def fail_pending(self, error: Exception) -> None:
        for answer in self._pending.values():
            if not answer.done():
                answer.set_result(error)


async def serve_calls(
    channel: Channel,
    handle: Callable[[Any], Awaitable[Any]],
    status: Callable[[], Any],
    heartbeat_s: float | None = None,
) -> None:
    """Run each call in a task of its own, until the caller hangs up. `handle` must return its errors."""
    tasks: dict[int | None, asyncio.Task[None]] = {}

    async def answer(number: int, request: Any) -> None:
        channel.send((number, await handle(request), status()))
        tasks.pop(number, None)

    async def beat(period_s: float) -> None:
        while True:
            await asyncio.sleep(period_s)
            channel.send((None, None, status()))

    if heartbeat_s:
        tasks[None] = asyncio.create_task(beat(heartbeat_s))
    async for number, request in channel.messages():
        if request is not _CANCEL:
            tasks[number] = asyncio.create_task(answer(number, request))
        elif number in tasks:
            tasks.pop(number).cancel()
