"""Serves the page and its questions on loopback, to whoever has its token. It only ever reads."""

import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from ramet.errors import ConfigError, describe
from ramet.report.viewer.page import page
from ramet.report.viewer.runs import Runs, ViewedRun
from ramet.report.viewer.search import search
from ramet.runtime.http.listener import has_token, listening
from ramet.runtime.http.server import LOOPBACK, Handler, HttpError, reply

logger = logging.getLogger(__name__)

# With any port, since a tunnel may bring the page to another one.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_TOKEN = web.AppKey("token", str)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@asynccontextmanager
async def serving(runs: Runs, port: int = 0) -> AsyncIterator[str]:
    """Gives the page's URL, with the token in it."""
    html = page()

    async def front(_: web.Request) -> web.Response:
        return web.Response(body=html, content_type="text/html", charset="utf-8")

    async def question(request: web.Request) -> web.Response:
        return reply(_answer(runs, request.match_info["topic"], request.query))

    app = web.Application(middlewares=[_guard])
    app[_TOKEN] = secrets.token_hex(24)
    app.add_routes([web.get("/", front), web.get("/api/{topic}", question)])
    try:
        listener = socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise ConfigError(f"--port: cannot listen on port {port}: {error}") from error
    with listener:
        async with listening(app, listener):
            yield f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={app[_TOKEN]}"


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        _admit(request)
        response = await handler(request)
    except HttpError as refusal:
        response = refusal.response()
    except web.HTTPException as error:
        response = HttpError(error.status, error.reason).response()
    except ConfigError as error:
        response = HttpError(422, str(error)).response()
    except Exception as error:
        logger.warning("%s raised %s.", request.path, describe(error), exc_info=error)
        response = HttpError(500, describe(error)).response()
    response.headers.update(_HEADERS)
    return response


def _admit(request: web.Request) -> None:
    # A foreign page can point its own name at loopback, but the browser then sends that name.
    if not _OWN_HOST.fullmatch(request.headers.get("Host", "")):
        raise HttpError(403, "the viewer answers only to 127.0.0.1 and localhost")
    # Never from a cookie, which a browser would also send to other users' ports on this machine.
    if not has_token(request, request.app[_TOKEN], request.query.get("token")):
        raise HttpError(401, "open the URL that `ramet view` printed, which has a new token at every start")


def _answer(runs: Runs, topic: str, query: Mapping[str, str]) -> Any:
    if topic == "runs":
        return list(runs.listings().values())
    run = runs.named.get(query.get("run", ""))
    if run is None:
        raise HttpError(404, f"there is no run {query.get('run')!r}")
    match topic:
        case "overview":
            return run.overview()
        case "metrics" | "ledger":
            records = run.metrics if topic == "metrics" else run.ledger
            return records.since(_number(query, "generation"), _number(query, "start"))
        case "groups":
            return run.index.since(_number(query, "after"), _number(query, "near") if query.get("near") else None)
        case "search":
            return search(run.index, query.get("phrase", ""), _number(query, "after"))
        case "group":
            return _group(run, query.get("file", ""), query.get("id", ""))
    raise HttpError(404, f"there is no topic {topic!r}")


def _group(run: ViewedRun, file: str, group_id: str) -> dict[str, Any]:
    group = run.index.find(file, group_id)
    detail = run.detail(group) if group else {}
    if not detail.get("rollouts"):
        raise HttpError(
            404,
            f"The run has no rollouts of {group_id} in {file}. The oldest are deleted beyond max_saved_rollouts_gib, "
            "a resumed run deletes those after its checkpoint, and a prompt that was never run has none.",
        )
    return detail


def _number(query: Mapping[str, str], name: str) -> int:
    text = query.get(name, "0")
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise HttpError(400, f"{name} should be a whole number, not {text!r}")
    return int(text)
