"""The SDK's transports, on Ramet's own reaper and HTTP client."""

import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from yarl import URL

from ramet.envs.mcp.settings import McpServerSettings
from ramet.errors import UNAUTHORISED, describe, is_transient
from ramet.runtime.http.client import MAX_REPLY_BYTES, open_session
from ramet.runtime.processes.child import QUIET_VARIABLES, Command, Output, pipe_to, under_reaper
from ramet.runtime.telemetry import opt_outs

_STREAM_END_S = 1
_GRACE_S = 0.8
"""To exit at the end of its input, and as long again at SIGINT. The SDK kills the reaper itself after 4 s."""

# The SDK logs with tracebacks, and unmasked, what reaches Ramet as an error too.
logging.getLogger("mcp").addHandler(logging.NullHandler())
logging.getLogger("mcp").propagate = False


@asynccontextmanager
async def over_stdio(settings: McpServerSettings, output: Output) -> AsyncIterator[Any]:
    executable, variables = str(settings.command), opt_outs() | QUIET_VARIABLES
    if executable == "python":
        executable = sys.executable
        search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(folder).absolute()) for folder in search_path)
    command = Command([executable, *settings.args], grace_s=_GRACE_S)
    program, *arguments = map(str, under_reaper(command, shares_input=True))
    parameters = StdioServerParameters(command=program, args=arguments, env=variables | settings.env, cwd=settings.cwd)
    async with pipe_to(output.write) as errors, stdio_client(parameters, errors) as streams:
        yield streams


class Refused(httpx2.TransportError):
    """The server has answered, with a status that says nothing about the call. The SDK would hide that status."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        super().__init__(f"answered {response.status} {response.reason}")
        self.status = response.status
        self.headers = response.headers


class Connections(httpx2.AsyncBaseTransport):
    """One pool for all sessions with a server. It is aiohttp's, as httpx scans its whole pool for each request."""

    def __init__(self, settings: McpServerSettings) -> None:
        self.has_sessions = False
        """Whether the server has ever given a session an id."""
        self._settings = settings
        self._pool = open_session(None, {})

    def transport(self) -> Transport:
        url = str(self._settings.url)
        if self._settings.transport == "sse":
            return sse_client(url, httpx_client_factory=self._client, max_sse_event_size=MAX_REPLY_BYTES)
        return streamable_http_client(
            url, http_client=self._client(), max_sse_event_size=MAX_REPLY_BYTES, keep_open_on_network_error=True
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if request.method == "GET" and MCP_SESSION_ID in request.headers and "last-event-id" not in request.headers:
            # This optional stream brings only notifications, which nobody reads, and takes a connection for good.
            return httpx2.Response(405)
        try:
            response = await self._send(request)
            self.has_sessions |= MCP_SESSION_ID in response.headers
            headers = list(response.raw_headers)
            if response.content_type == "text/event-stream":
                return httpx2.Response(response.status, headers=headers, stream=_Events(response))
            return httpx2.Response(response.status, headers=headers, content=await response.read())
        except (aiohttp.ClientError, OSError) as error:
            raise httpx2.NetworkError(describe(error)) from error

    async def close(self) -> None:
        """Not `aclose`, which a session's client may call."""
        await self._pool.close()

    async def _send(self, request: httpx2.Request) -> aiohttp.ClientResponse:
        response = await self._pool.request(
            request.method,
            URL(str(request.url), encoded=True).with_user(None),  # A password in it has become a header.
            data=await request.aread() or None,
            headers=request.headers.multi_items(),
            allow_redirects=False,
            auto_decompress=False,
        )
        has_own_error = response.status == 500 and response.content_type == "application/json"
        if response.status in UNAUTHORISED or (is_transient(response.status) and not has_own_error):
            response.release()
            raise Refused(response)
        return response

    def _client(self, headers: object = None, timeout: object = None, auth: object = None) -> httpx2.AsyncClient:
        """Each session has its own, and so its own cookies. The parameters are those of the SDK's factories."""
        return httpx2.AsyncClient(transport=self, headers=self._settings.headers, trust_env=False)


class _Events(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._response.content.iter_any():
                yield chunk
        except (aiohttp.ClientError, OSError) as error:
            raise httpx2.ReadError(describe(error)) from error

    async def aclose(self) -> None:
        """The SDK leaves a stream at its last event. Only a stream that has ended frees its connection for reuse."""
        try:
            if not self._response.content.is_eof():
                with anyio.move_on_after(_STREAM_END_S), suppress(aiohttp.ClientError, OSError):
                    await self._response.content.wait_eof()
        finally:
            self._response.release()
