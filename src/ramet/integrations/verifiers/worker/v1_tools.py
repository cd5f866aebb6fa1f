"""Holds v1's tools to the rule on tool faults. The library runs them in processes of their own, and has no hook."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from verifiers.v1 import rollout
from verifiers.v1.runtimes.subprocess import SubprocessRuntime
from yarl import URL

from ramet.envs.tool_faults import SuspectCalls, ToolFaults
from ramet.integrations.verifiers.worker import tool_server

_PATH = "/tool_calls"


class ToolWatch:
    """`suspect_calls` has those of each running trace's episode, by the trace's id."""

    def __init__(self, own_url: str) -> None:
        self.suspect_calls: dict[str, SuspectCalls] = {}
        self.route = web.post(_PATH, self._note)
        self._faults = ToolFaults()
        _launch_servers_watched(own_url + _PATH)
        _name_traces_to_servers()

    async def _note(self, request: web.Request) -> web.Response:
        call = await request.json()
        tool = call["tool"]
        suspect_calls = self.suspect_calls.get(call["trace"], SuspectCalls())
        if call["error"] is None:
            self._faults.succeeded(tool)
        elif not self._faults.shows_status(call["status"], tool, call["arguments"], suspect_calls):
            suspect_calls.add_outage(f"the tool {tool} failed: {call['error']}")
        return web.Response()


def _launch_servers_watched(report_url: str) -> None:
    run_background = SubprocessRuntime.run_background

    async def run_watched(runtime: Any, argv: list[str], env: dict[str, str], log: str) -> None:
        if "VF_CONFIG" in env and argv[1:2] == ["-m"]:
            argv = [*argv[:2], tool_server.__name__, *argv[2:]]
            env = env | {tool_server.REPORT_URL: report_url}
        await run_background(runtime, argv, env, log)

    SubprocessRuntime.run_background = run_watched


def _name_traces_to_servers() -> None:
    """A server that all traces share learns from its URL whose call it is. Others' servers keep their URLs."""
    serve_tools = rollout.serve_tools

    @asynccontextmanager
    async def serve_named(toolsets: list[Any], runtime: Any, **options: Any) -> AsyncIterator[dict[str, str]]:
        launched = {toolset.server_name for toolset in toolsets if not toolset.config.url}
        launched |= {name for name, server in (options["shared"] or {}).items() if not server.external}
        query = {tool_server.TRACE_PARAMETER: options["state_route"]}
        async with serve_tools(toolsets, runtime, **options) as urls:
            yield urls | {name: str(URL(urls[name]).update_query(query)) for name in launched}

    rollout.serve_tools = serve_named
