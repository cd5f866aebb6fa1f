"""What all of Ramet's servers share. The `verifiers` worker imports this, so it needs nothing but aiohttp."""

import hmac
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from ramet.errors import ConfigError

_BACKLOG = 4096


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from error


@asynccontextmanager
async def listening(app: web.Application, *sockets: socket.socket) -> AsyncIterator[None]:
    """Serve the application during the block. A handler is cancelled when its caller hangs up."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
    await runner.setup()
    try:
        for each in sockets:
            await web.SockSite(runner, each, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


def is_from_web_page(request: web.Request) -> bool:
    """A web page can post to loopback too, but the browser then says where the page is from."""
    return "Origin" in request.headers


def has_token(request: web.Request, token: str, given: str | None = None) -> bool:
    """`given` takes precedence over the request's bearer token."""
    given = given or request.headers.get("Authorization", "").removeprefix("Bearer ")
    return hmac.compare_digest(given.encode(errors="replace"), token.encode(errors="replace"))
