"""Passes requests on to another server as they are. Whoever sends one bounds it, by hanging up."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from yarl import URL

from ramet.errors import describe
from ramet.runtime.http.client import open_session
from ramet.runtime.http.keepalive import READ_TIMEOUT_HEADER, kept_alive
from ramet.runtime.http.server import HttpError

RETRY_HEADER = "x-stainless-retry-count"
"""In which OpenAI's and Anthropic's clients say how often they have sent this request before."""

_PASSED_HEADERS = ("Content-Type", "Cookie", "anthropic-version", READ_TIMEOUT_HEADER, RETRY_HEADER)


class Relay:
    """The caller's own token is never passed on. `token` takes its place. A `url` is quoted already."""

    def __init__(self, token: str | None = None) -> None:
        self._session = open_session(token, {})

    async def pass_on(self, request: web.Request, url: str) -> web.Response:
        async with self._asking(request, url) as answer:
            return web.Response(body=await answer.read(), status=answer.status, headers=_kept(answer))

    async def stream(self, request: web.Request, url: str) -> web.StreamResponse:
        """The reply is passed on as it comes. If the server breaks off, so does the relay."""
        async with self._asking(request, url) as answer:
            response = web.StreamResponse(status=answer.status, headers=_kept(answer))
            try:
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
            except (aiohttp.ClientError, OSError):
                if request.transport:
                    request.transport.close()
            return response

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _asking(self, request: web.Request, url: str) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {name: request.headers[name] for name in _PASSED_HEADERS if name in request.headers}
        data = await request.read()
        try:
            with kept_alive(request):  # The server's own interim responses end here.
                answer = await self._session.request(
                    request.method, URL(url, encoded=True), data=data, headers=headers, allow_redirects=False
                )
            async with answer:
                yield answer
        except (aiohttp.ClientError, OSError) as error:
            raise HttpError(502, f"the server behind the relay did not answer: {describe(error)}") from error


def _kept(answer: aiohttp.ClientResponse) -> list[tuple[str, str]]:
    return [(name, value) for name in ("Content-Type", "Set-Cookie") for value in answer.headers.getall(name, ())]
