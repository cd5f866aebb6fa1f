"""Runs a v1 toolset's module as the library would, and tells the worker how each call ended.

Over MCP an exception is only its text, which does not say whose fault it was.
"""

import asyncio
import json
import os
import runpy
import sys
import urllib.request
from typing import Any

from mcp.server.mcpserver import MCPServer
from verifiers.v1.mcp.server import _request_query

from ramet.envs.tool_faults import status_for
from ramet.errors import describe

REPORT_URL = "RAMET_TOOL_REPORT_URL"
TRACE_PARAMETER = "ramet_trace"

_TIMEOUT_S = 60


def _watch(server: Any) -> None:
    call_tool = server.call_tool

    async def watched(name: str, arguments: Any, *more: Any, **keywords: Any) -> Any:
        call = {"trace": _request_query(TRACE_PARAMETER), "tool": name, "arguments": arguments}
        try:
            result = await call_tool(name, arguments, *more, **keywords)
        except Exception as error:
            failure = {"status": status_for(error), "error": describe(error.__cause__ or error)}
            await asyncio.to_thread(_report, call | failure)
            raise
        if not getattr(result, "is_error", False):
            await asyncio.to_thread(_report, call | {"error": None})
        return result

    server.call_tool = watched


def _report(call: dict[str, Any]) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(os.environ[REPORT_URL], json.dumps(call).encode(), _TIMEOUT_S).close()


def main() -> None:
    make_app = MCPServer.streamable_http_app

    # By then the toolset has registered its tools, which some do by replacing `call_tool`.
    def make_watched_app(server: Any, **options: Any) -> Any:
        _watch(server)
        return make_app(server, **options)

    MCPServer.streamable_http_app = make_watched_app
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
