"""Servers that bind first and then tell their address, and refuse what is too large, too deep or unauthorised."""

import asyncio
import ipaddress
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

from aiohttp import web

from ramet.errors import (
    BadInput,
    ConfigError,
    EpisodeOver,
    NotScored,
    OutOfContext,
    RametError,
    RequestFailed,
    describe,
)
from ramet.runtime.encoding import dumps, loads
from ramet.runtime.http.listener import bind, has_token, is_from_web_page, listening

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE = "RAMET_TOKEN"
NODE_VARIABLE = "RAMET_NODE"
"""Tells a placed process the id of its Ray node, or `LOCAL_NODE` if it has none."""
LOCAL_NODE = "local"
MAX_BODY_BYTES = 32 << 20
HEALTH_PATHS = ("/", "/health", "/healthz", "/livez", "/readyz")

_BODY_TIMEOUT_S = 60

Handler: TypeAlias = Callable[[web.Request], Awaitable[web.StreamResponse]]


class HttpError(Exception):
    """Ends a request with an error."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        """In OpenAI's form."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def response(self) -> web.Response:
        return reply(self.body(), self.status)


ErrorBody: TypeAlias = Callable[[HttpError, web.Request], dict[str, Any]]


def reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json")


async def body_of(request: web.Request) -> dict[str, Any]:
    try:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            data = await request.read()
    except web.HTTPRequestEntityTooLarge as error:
        raise HttpError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB") from error
    except TimeoutError as error:
        raise HttpError(408, f"the body did not arrive within {_BODY_TIMEOUT_S} s") from error
    body = loads(data or b"{}")
    if not isinstance(body, dict):
        raise BadInput("the body should be a JSON object")
    return body


def token_for(host: str) -> str | None:
    """The token that a server on this host demands: none on loopback, and one from the environment anywhere else."""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    token = os.environ.get(TOKEN_VARIABLE)
    if not token:
        raise ConfigError(f"other machines could reach {host}, so set the variable {TOKEN_VARIABLE} to a secret token")
    return token


@asynccontextmanager
async def serving(
    routes: Iterable[web.RouteDef],
    host: str = LOOPBACK,
    port: int = 0,
    *,
    cookie: Callable[[web.Request], str] | None = None,
    token: str | None = None,
    error_body: ErrorBody = lambda error, _: error.body(),
) -> AsyncIterator[str]:
    """Serve the routes and the health probes, and give the URL. `cookie` makes a `Set-Cookie` for every reply.

    A `token` is demanded on any host, in place of the one that `token_for` gives.
    """
    guard = _guard(token or token_for(host), cookie, error_body)
    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes([*(web.get(path, _alive) for path in HEALTH_PATHS), *routes])
    with bind(host, port) as listener:
        async with listening(app, listener):
            name = f"[{host}]" if ":" in host else host
            yield f"http://{name}:{listener.getsockname()[1]}"


async def _alive(_: web.Request) -> web.Response:
    return reply({"status": "ok"})


def _guard(token: str | None, cookie: Callable[[web.Request], str] | None, error_body: ErrorBody) -> Any:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _admit(request, token)
            response = await handler(request)
        except Exception as error:
            refused = refusal(error, request)
            response = reply(error_body(refused, request), refused.status)
        if cookie is not None:
            response.headers.add("Set-Cookie", cookie(request))
        return response

    return guard


def _admit(request: web.Request, token: str | None) -> None:
    if token is None:
        if is_from_web_page(request):
            raise HttpError(403, "requests from web pages are refused")
        return
    is_known = has_token(request, token) or has_token(request, token, request.headers.get("x-api-key"))
    if not is_known and request.path not in HEALTH_PATHS:
        raise HttpError(
            401, f"this server needs its token ({TOKEN_VARIABLE}) as `Authorization: Bearer` or `x-api-key`"
        )


def refusal(error: Exception, request: web.Request) -> HttpError:
    match error:
        case HttpError():
            return error
        case web.HTTPException():
            return HttpError(error.status, f"{error.reason}: {request.method} {request.path}")
        case OutOfContext():
            return HttpError(400, f"beyond the maximum context length: {error}", "context_length_exceeded")
        case EpisodeOver():
            return HttpError(400, str(error), "max_turns_exceeded")
        case BadInput():
            return HttpError(400, str(error))
        case NotScored() | RequestFailed() | RametError():
            return HttpError(502, str(error))
    logger.warning("%s %s raised %s.", request.method, request.path, describe(error), exc_info=error)
    return HttpError(500, describe(error))
