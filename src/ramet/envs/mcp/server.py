"""One MCP server of an environment: its tools, its sessions, and whose fault a failed call is."""

import gc
import logging
from http import HTTPStatus
from typing import Any

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError

from ramet.envs.mcp.content import text_of
from ramet.envs.mcp.session import Session
from ramet.envs.mcp.settings import McpServerSettings
from ramet.envs.mcp.transports import Connections, over_stdio
from ramet.envs.tool_faults import SuspectCalls, ToolFaults
from ramet.envs.tools import ToolError
from ramet.errors import ConfigError, Outage
from ramet.records import Tool
from ramet.runtime.coroutines import all_of
from ramet.runtime.processes.child import Output

logger = logging.getLogger(__name__)

_PROTOCOL_FAULTS = types.PARSE_ERROR, types.INVALID_REQUEST, types.METHOD_NOT_FOUND, types.HEADER_MISMATCH
"""The model writes only a call's name and arguments, so it cannot cause these."""
_SESSIONS_PER_COLLECTION = 500
"""The SDK leaves each session in reference cycles, which are old by then, and Ramet collects old ones rarely."""


class Server:
    def __init__(self, name: str, settings: McpServerSettings, timeout_s: float) -> None:
        self.name = name
        self.settings = settings
        self._label = f"the MCP server {name}"
        self._timeout_s = settings.timeout_s or timeout_s
        self._connections = Connections(settings) if settings.url else None
        # The protocol's versions without a handshake have no sessions over HTTP either, so they come second.
        self._mode = "legacy"
        self._faults = ToolFaults()
        self._reported: set[str] = set()
        self._sessions: set[Session] = set()
        self._num_ended = 0
        self._shared: Session | None = None

    async def list_tools(self) -> list[Tool]:
        """The chosen tools' schemas, in the server's order. Raises `ConfigError`."""
        try:
            listed = await self._negotiate()
        except Outage as error:
            raise ConfigError(str(error)) from error
        except MCPError as error:
            raise ConfigError(f"{self._label} does not list its tools: {error}") from error
        if self._connections and not self._has_sessions and not self.settings.shared:
            advice = "If its tools keep none, set shared: true, which is faster too"
            logger.warning("The MCP server %s has no sessions, so episodes share any state. %s.", self.name, advice)
        return list(map(self._schema, self._chosen(listed)))

    def session(self) -> Session:
        """A new session, or else the shared one, which is replaced once it has ended."""
        if not self.settings.shared:
            return self._open()
        if self._shared is None or self._shared.has_ended:
            self._shared = self._open()
        return self._shared

    async def call(self, session: Session, name: str, arguments: dict[str, Any], suspect_calls: SuspectCalls) -> str:
        """As `Toolset.call`."""
        tool = name.removeprefix(self.settings.tool_prefix)
        try:
            result = await session.request(lambda client: client.call_tool(tool, arguments), tool, self._timeout_s)
        except MCPError as error:
            if error.code in _PROTOCOL_FAULTS:
                raise Outage(f"{self._label} refused a call of {tool}: {error}") from error
            if error.code == types.INTERNAL_ERROR:
                self._faults.shows_status(HTTPStatus.INTERNAL_SERVER_ERROR, name, arguments, suspect_calls)
            raise self._tool_error(session, name, str(error)) from error
        if result.is_error:
            raise self._tool_error(session, name, text_of(result))
        self._faults.succeeded(name)
        return text_of(result)

    async def close(self) -> None:
        await all_of(session.close() for session in list(self._sessions))
        if self._connections:
            await self._connections.close()

    @property
    def _has_sessions(self) -> bool:
        return self.settings.transport == "sse" or bool(self._connections and self._connections.has_sessions)

    def _open(self) -> Session:
        output = None
        if self._connections:
            transport = self._connections.transport()
        else:
            output = Output(self.name, quiet=True)  # Many servers write a line for each request.
            transport = over_stdio(self.settings, output)
        session = Session(self._label, transport, self._mode, self.settings.startup_timeout_s, output)
        self._sessions.add(session)
        session.task.add_done_callback(lambda _: self._forget(session))
        return session

    def _forget(self, session: Session) -> None:
        self._sessions.remove(session)
        self._num_ended += 1
        if self._num_ended % _SESSIONS_PER_COLLECTION == 0:
            gc.collect()

    def _tool_error(self, session: Session, name: str, message: str) -> ToolError:
        """Only a tool's first is logged. The server's output often has the cause, which the message leaves out."""
        if name not in self._reported:
            self._reported.add(name)
            logger.info("The tool %s failed, which the model is told: %s", name, session.with_output(f"{message:.300}"))
        return ToolError(message)

    async def _negotiate(self) -> list[types.Tool]:
        try:
            return await self._list()
        except Outage as error:
            if not isinstance(error.__cause__, MCPError) or isinstance(error.__cause__, ConnectionClosedError):
                raise
        self._mode = "auto"
        return await self._list()

    async def _list(self) -> list[types.Tool]:
        session = self.session()
        try:
            return await session.request(_all_pages, "tools/list", self._timeout_s)
        finally:
            if not self.settings.shared:
                await session.close()

    def _chosen(self, listed: list[types.Tool]) -> list[types.Tool]:
        names = [tool.name for tool in listed]
        wanted, excluded = self.settings.tools or names, self.settings.exclude_tools
        unknown = [name for name in (*wanted, *excluded) if name not in names]
        if unknown:
            raise ConfigError(f"{self._label} has no tool {' or '.join(unknown)}; its tools are {', '.join(names)}")
        chosen = [tool for tool in listed if tool.name in wanted and tool.name not in excluded]
        if not chosen:
            raise ConfigError(f"{self._label} has no tool to offer")
        return chosen

    def _schema(self, tool: types.Tool) -> Tool:
        name = self.settings.tool_prefix + tool.name
        parameters = dict(tool.input_schema)
        parameters.setdefault("properties", {})  # Chat templates go through them without asking.
        function = {"name": name, "description": tool.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


async def _all_pages(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools, cursors = list(page.tools), set()
    while page.next_cursor:
        if page.next_cursor in cursors:
            raise ValueError("its pages go in a circle")
        cursors.add(page.next_cursor)
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools
