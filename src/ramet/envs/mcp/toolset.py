"""An environment's MCP servers as one toolset.

An episode opens a session with a server at its first call there, and closes it when it has been played. It takes one
slot for all its sessions, outside the batch barrier, and frees it before any sibling has to be scored. So the bound
cannot deadlock. An episode never changes sessions, and fails if it loses one.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ramet.envs.mcp.settings import McpServers, enabled_servers
from ramet.envs.runner import ManagedEpisode
from ramet.envs.tools import names_of
from ramet.envs.toolsets import Toolset
from ramet.errors import BadInput, ConfigError, Problems
from ramet.records import Tool
from ramet.runtime.clock import deadlines_paused
from ramet.runtime.coroutines import all_of
from ramet.runtime.http.client import within_file_limit

if TYPE_CHECKING:
    from ramet.envs.mcp.server import Server
    from ramet.envs.mcp.session import Session


def mcp_toolsets(name: str, servers: McpServers, timeout_s: float) -> list[Toolset]:
    return [McpTools(f"env.{name}.mcp_servers", servers, timeout_s)] if enabled_servers(servers) else []


def episode_limit(servers: McpServers) -> int | None:
    """How many episodes may hold sessions at once, if any does."""
    own = [each for each in enabled_servers(servers).values() if not each.shared]
    if not own:
        return None
    files_each = sum(4 if each.command else 1 for each in own)
    return within_file_limit(min(each.session_limit for each in own), files_each)


class _Lease:
    """The sessions of one episode."""

    def __init__(self, episode: ManagedEpisode, slots: asyncio.Semaphore) -> None:
        self._episode = episode
        self._slots = slots
        self._sessions: dict[Server, Session] = {}
        self._held = AsyncExitStack()
        self._lock = asyncio.Lock()
        self._ending: asyncio.Task[None] | None = None

    async def session(self, server: "Server") -> "Session":
        async with self._lock:
            if self._ending is not None:
                raise BadInput("an MCP server's tool cannot be called once its episode has been played")
            if server not in self._sessions:
                await self._open(server)
            return self._sessions[server]

    def end(self) -> "asyncio.Task[None]":
        self._ending = self._ending or asyncio.create_task(self._free())
        return self._ending

    async def _open(self, server: "Server") -> None:
        is_own = not server.settings.shared
        if is_own and all(other.settings.shared for other in self._sessions):
            await self._held.enter_async_context(self._episode.queued(self._slots))
        self._sessions[server] = server.session()
        if is_own:
            self._held.push_async_callback(self._sessions[server].close)

    async def _free(self) -> None:
        async with self._lock:
            await self._held.aclose()


class McpTools:
    def __init__(self, key: str, servers: McpServers, timeout_s: float) -> None:
        self._key = key
        self._settings = enabled_servers(servers)
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(episode_limit(servers) or 1)
        self._servers: list[Server] = []
        self._by_tool: dict[str, Server] = {}
        self._schemas: list[Tool] = []
        self._leases: dict[ManagedEpisode, _Lease] = {}

    async def list_tools(self) -> Sequence[Tool]:
        if find_spec("mcp") is None:
            raise ConfigError.at(self._key, "needs Ramet's 'mcp' extra")
        from ramet.envs.mcp.server import Server  # Imported late, as the SDK takes a second to import.

        self._servers = [Server(name, settings, self._timeout_s) for name, settings in self._settings.items()]
        problems = Problems()

        async def tools_of(server: Server) -> list[Tool]:
            with problems.collected(f"{self._key}.{server.name}"):
                return await server.list_tools()
            return []

        for server, schemas in zip(self._servers, await all_of(map(tools_of, self._servers)), strict=True):
            self._by_tool |= dict.fromkeys(names_of(schemas), server)
            self._schemas += schemas
        if problems:
            raise ConfigError(*problems)
        return self._schemas

    async def start(self, episode: ManagedEpisode) -> Sequence[Tool]:
        if episode not in self._leases:
            self._leases[episode] = _Lease(episode, self._slots)
            episode.on_close.append(self._leases[episode].end)
        return self._schemas

    async def call(self, episode: ManagedEpisode, name: str, arguments: dict[str, Any]) -> str:
        server = self._by_tool[name]
        # The server's own timeouts hold instead. If another came first, a shared server that hangs would stay.
        with deadlines_paused():
            session = await self._leases[episode].session(server)
            return await server.call(session, name, arguments, episode.suspect_calls)

    async def release(self, episode: ManagedEpisode) -> None:
        if episode in self._leases:
            await asyncio.shield(self._leases.pop(episode).end())

    async def close(self) -> None:
        await all_of(server.close() for server in self._servers)
