"""A pool of connections to one server. Calls beyond its size wait their turn, and each has a deadline."""

import asyncio
import resource
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
from yarl import URL

from ramet.errors import ASKING_TO_WAIT, BadInput, ConfigError, RequestFailed, Unreachable, describe, is_transient
from ramet.redaction import MASK
from ramet.runtime.clock import deadlines_paused
from ramet.runtime.encoding import dumps, loads_reply
from ramet.runtime.http import throttle

MAX_REPLY_BYTES = 256 << 20

_BACKOFF_S = 0.25
# Below the 5 s after which uvicorn closes an idle connection, as a request sent into that moment is lost.
_KEEPALIVE_S = 4


@dataclass(frozen=True, slots=True)
class HttpResponse:
    where: str
    status: int
    body: bytes
    cookies: Mapping[str, str]

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def complaint(self) -> str:
        return f"{self.where} answered {self.status}: {' '.join(self.text.split()):.300}"

    def json(self) -> Any:
        if self.status >= 300:
            kind = Unreachable if is_transient(self.status) else RequestFailed
            raise kind(self.complaint(), self.status)
        try:
            return loads_reply(self.body)
        except BadInput as error:
            raise Unreachable(f"{self.complaint()}, which is {error}") from error


def within_file_limit(wanted: int, files_each: float = 1, share: float = 0.25) -> int:
    """How many connections or processes fit in a share of the limit on open files, which other pools need too."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if soft == resource.RLIM_INFINITY else max(1, min(wanted, int(share * soft / files_each)))


def raise_file_limit() -> None:
    """Raise it to the hard limit. Ramet's pools are bounded either way, but many instances need many files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def open_session(token: str | None, headers: Mapping[str, str]) -> aiohttp.ClientSession:
    """The session keeps no cookies, and leaves connection limits and timeouts to its user."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
        headers={**headers, **({"Authorization": f"Bearer {token}"} if token else {})},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    )


class Client:
    """`name` stands for the server in errors. Cookies are never kept: they belong to an episode, not to the pool.

    Leave out `connections` or `timeout_s` only where the caller has a bound of its own.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        token: str | None = None,
        connections: int | None = 256,
        timeout_s: float | None = 600,
    ) -> None:
        self.url = url.rstrip("/")
        self.name = name
        self._token = token
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(within_file_limit(connections) if connections else sys.maxsize)
        self._session: aiohttp.ClientSession | None = None

    @property
    def _server(self) -> str:
        return str(URL(self.url).origin())

    async def get(self, path: str) -> HttpResponse:
        return await self._send("GET", path, None, {})

    async def post(
        self, path: str, body: Any, *, cookies: Mapping[str, str] | None = None, attempts: int = 1
    ) -> HttpResponse:
        """Only a call without effects should be given more than one attempt."""
        data = dumps(body)
        for attempt in range(1, attempts):
            try:
                answer = await self._send("POST", path, data, cookies or {})
                if not is_transient(answer.status):
                    return answer
            except Unreachable as error:
                if isinstance(error.__cause__, TimeoutError):
                    raise
            await asyncio.sleep(_BACKOFF_S * 4 ** (attempt - 1))
        return await self._send("POST", path, data, cookies or {})

    async def watched_post(self, path: str, body: Any, on_data: Callable[[bytes], None]) -> HttpResponse:
        """The reply is shown to `on_data` as it comes. The caller bounds the call, so `timeout_s` does not."""
        return await self._send("POST", path, dumps(body), {}, on_data)

    async def require(self) -> None:
        """Raise unless something answers at the URL."""
        try:
            async with asyncio.timeout(10):
                await self.get("/")
        except (Unreachable, TimeoutError) as error:
            raise ConfigError(f"nothing answers at {self.url} for {self.name}") from error

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def _send(
        self,
        method: str,
        path: str,
        data: bytes | None,
        cookies: Mapping[str, str],
        on_data: Callable[[bytes], None] | None = None,
    ) -> HttpResponse:
        where = f"{self.name} ({method} {path})"
        headers = {"Cookie": "; ".join(f"{key}={value}" for key, value in cookies.items())} if cookies else None
        if self._session is None:
            self._session = open_session(self._token, {"Content-Type": "application/json"})
        request = partial(self._session.request, method, data=data, headers=headers, allow_redirects=False)
        try:
            async with self._slots:
                if throttle.is_paused(self._server):
                    with deadlines_paused():
                        await throttle.wait_for(self._server)
                timeout = asyncio.timeout(None if on_data else self._timeout_s)
                async with timeout, request(URL(self.url + path)) as response:
                    if response.status in ASKING_TO_WAIT:
                        throttle.pause(self._server, response.headers.get("Retry-After", ""))
                    body = await _read(response, where, on_data)
        except TimeoutError as error:
            raise Unreachable(f"{where} did not answer within {self._timeout_s} s") from error
        except (aiohttp.ClientError, OSError) as error:
            raise Unreachable(f"{where} failed: {describe(error)}") from error
        if self._token and response.status >= 300:
            body = body.replace(self._token.encode(), MASK.encode())
        pairs = (line.partition(";")[0].partition("=") for line in response.headers.getall("Set-Cookie", ()))
        return HttpResponse(where, response.status, body, {key.strip(): value for key, _, value in pairs})


async def _read(response: aiohttp.ClientResponse, where: str, on_data: Callable[[bytes], None] | None) -> bytes:
    chunks = []
    size = 0
    async for chunk in response.content.iter_any():
        chunks.append(chunk)
        if on_data:
            on_data(chunk)
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise Unreachable(f"{where} answered with more than {MAX_REPLY_BYTES >> 20} MiB")
    return b"".join(chunks)
