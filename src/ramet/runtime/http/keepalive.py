"""Keeps a client's read timeout from firing while its answer is being made.

Nothing is sent at first, so an error that is known at once still decides the status.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from aiohttp import HttpVersion11, web

from ramet.runtime.encoding import dumps

READ_TIMEOUT_HEADER = "x-stainless-read-timeout"
"""In which OpenAI's and Anthropic's Python clients announce their timeout, in seconds."""
COMMENT = b": keep-alive\n\n"

_PERIOD_S = 2.0
_SHORTEST_PERIOD_S = 0.02


def event(data: object, name: str | None = None) -> bytes:
    """A server-sent event."""
    head = f"event: {name}\n".encode() if name else b""
    return b"%bdata: %b\n\n" % (head, dumps(data))


class EventStream:
    """A response of server-sent events, which starts with whatever is sent first."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    @property
    def has_started(self) -> bool:
        return self._response.prepared

    def kept_alive(self, ping: bytes) -> AbstractContextManager[None]:
        return _repeating(lambda: self._send(ping), _period(self._request))

    async def finish(self, events: Iterable[bytes]) -> web.StreamResponse:
        await self._send(b"".join(events))
        return self._response

    async def _send(self, data: bytes) -> None:
        with suppress(ConnectionError):  # The client has hung up, which cancels the handler.
            await self._response.prepare(self._request)
            await self._response.write(data)


def kept_alive(request: web.Request) -> AbstractContextManager[None]:
    """Send interim responses during the block, which leave the status open.

    Only the clients that announce their timeout get them, since others, such as `urllib`, take one for the answer.
    """
    if READ_TIMEOUT_HEADER not in request.headers or request.version < HttpVersion11:
        return nullcontext()

    async def send() -> None:
        if request.transport is not None:
            request.transport.write(b"HTTP/1.1 102 Processing\r\n\r\n")

    return _repeating(send, _period(request))


def _period(request: web.Request) -> float:
    try:
        timeout_s = float(request.headers[READ_TIMEOUT_HEADER])
    except (KeyError, ValueError):
        return _PERIOD_S
    return min(_PERIOD_S, max(_SHORTEST_PERIOD_S, timeout_s / 4))


@contextmanager
def _repeating(send: Callable[[], Awaitable[None]], period_s: float) -> Iterator[None]:
    async def repeat() -> None:
        while True:
            await asyncio.sleep(period_s)
            await send()

    repeating = asyncio.create_task(repeat())
    try:
        yield
    finally:
        repeating.cancel()
