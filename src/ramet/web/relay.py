"""Passes requests on to another server as they are. Whoever sends one bounds it, by hanging up."""

import aiohttp
from aiohttp import web
from yarl import URL

from ramet.errors import describe
from ramet.web.client import open_session
from ramet.web.server import Refusal


class Relay:
    """The caller's own token is never passed on. `token` takes its place."""

    def __init__(self, token: str | None = None) -> None:
        self._session = open_session(token, {})

    async def pass_on(self, request: web.Request, url: str) -> web.Response:
        """`url` is quoted already."""
        headers = {name: request.headers[name] for name in ("Content-Type", "Cookie") if name in request.headers}
        data = await request.read()
        try:
            async with self._session.request(
                request.method, URL(url, encoded=True), data=data, headers=headers, allow_redirects=False
            ) as answer:
                body = await answer.read()
        except (aiohttp.ClientError, OSError) as error:
            raise Refusal(502, f"the server behind the relay did not answer: {describe(error)}") from error
        kept = [(name, value) for name in ("Content-Type", "Set-Cookie") for value in answer.headers.getall(name, ())]
        return web.Response(body=body, status=answer.status, headers=kept)

    async def close(self) -> None:
        await self._session.close()
