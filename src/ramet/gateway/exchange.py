"""What the gateway gives an API in order to answer one request, and what it needs of that API."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace

from aiohttp import web

from ramet.chat.calls import as_served
from ramet.gateway.callers import Body, Caller
from ramet.gateway.redelivery import Deliveries
from ramet.gateway.stored_responses import StoredResponses
from ramet.records import Prompt, Reply
from ramet.runtime.http.keepalive import COMMENT
from ramet.runtime.http.server import HttpError


@dataclass(frozen=True, slots=True)
class Exchange:
    request: web.Request
    body: Body
    model: str
    caller_for: Callable[[Body], Awaitable[Caller]]
    stored: StoredResponses
    deliveries: Deliveries

    async def caller(self) -> Caller:
        """This may have to load the model, so check the request first."""
        return await self.caller_for(self.body)

    async def choices(self, prompt: Prompt, count: int) -> list[Reply]:
        """With their messages as a server would give them."""
        caller = await self.caller()
        replies = await self.deliveries.replies(self.request, lambda: caller.choices(prompt, count))
        return [replace(reply, message=as_served(reply.message)) for reply in replies]

    async def reply(self, prompt: Prompt) -> Reply:
        (reply,) = await self.choices(prompt, 1)
        return reply


@dataclass(frozen=True, slots=True)
class Api:
    """A stream is the finished answer played back, as calls and reasoning are known only once all of it is parsed."""

    answer: Callable[[Exchange], Awaitable[Body]]
    events: Callable[[Body, Body], Iterable[bytes]]
    """For an answer and its request."""
    error_event: Callable[[HttpError], bytes]
    ping: bytes = COMMENT
