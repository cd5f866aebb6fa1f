"""MCP over HTTP, against servers on the official SDK."""

import asyncio
import socket
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, Response
from yarl import URL

from ramet.envs.functions import RewardFunction
from ramet.envs.mcp.server import Server
from ramet.envs.mcp.settings import McpServerSettings
from ramet.envs.mcp.toolset import McpTools
from ramet.envs.tool_faults import SuspectCalls
from ramet.errors import ConfigError, Outage
from ramet.records import Sampling
from support.mcp_tools import ADD_TWICE, all_results, playing
from support.rollouts import manager_for, task

pytestmark = pytest.mark.slow


def counter():
    server, totals = MCPServer("counter", log_level="ERROR"), Counter()

    @server.tool()
    async def add(n: int, context: Context) -> int:
        """Add to this session's total."""
        request = context.request_context.request
        session = request.headers.get("mcp-session-id") or request.query_params.get("session_id")
        totals[session] += n
        return totals[session]

    return server


def guarded(app, refusal):
    """`refusal(headers, method)` may give a response in the app's place."""

    async def guard(scope, receive, send):
        headers = {key.decode(): value.decode() for key, value in scope.get("headers", ())}
        response = scope["type"] == "http" and refusal(headers, scope["method"])
        await (response or app)(scope, receive, send)

    return guard


@asynccontextmanager
async def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


def group(app, path="/mcp", count=3, **settings):
    async def run():
        async with serving(app) as url:
            runner = RewardFunction(lambda answer, row: 1.0)
            runner.toolsets = [McpTools("servers", {"a": McpServerSettings(url=url + path, **settings)}, 20)]
            try:
                await runner.open_toolsets()
                return await manager_for(runner, playing(ADD_TWICE), context=4000).run(task(), count, Sampling())
            finally:
                await runner.toolsets[0].close()

    return asyncio.run(run())


@pytest.mark.parametrize("json_response", [False, True])
def test_state_never_crosses_episodes_and_every_session_is_ended(json_response, caplog):
    methods = Counter()

    def refusal(headers, method):
        methods[method] += 1
        return headers.get("x-team") != "blue" and Response(status_code=401)

    app = guarded(counter().streamable_http_app(json_response=json_response), refusal)
    assert all_results([group(app, headers={"X-Team": "blue"})]) == [["2", "5"]] * 3
    assert methods["DELETE"] == 1 + 3
    assert "has no sessions" not in caplog.text


def test_a_redirect_and_compressed_replies():
    app = GZipMiddleware(counter().streamable_http_app(json_response=True), minimum_size=1)
    assert all_results([group(app, "/mcp/", count=1)]) == [["2", "5"]]


def test_a_server_that_has_gone_is_an_outage_and_an_absent_one_a_config_error():
    async def run():
        async with serving(counter().streamable_http_app()) as url:
            server = Server("a", McpServerSettings(url=f"{url}/mcp"), 20)
            session = server.session()
            assert await server.call(session, "add", {"n": 1}, SuspectCalls()) == "1"
        with socket.socket() as closed:  # Holds the port, so that nothing else can answer there.
            closed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            closed.bind(("127.0.0.1", URL(url).port))
            with pytest.raises(Outage, match="the MCP server a was lost"):
                await server.call(session, "add", {"n": 1}, SuspectCalls())
            with pytest.raises(ConfigError, match=r"did not start a session: .*Cannot connect"):
                await server.list_tools()
        await server.close()

    asyncio.run(run())


def test_the_older_transport_of_server_sent_events():
    assert all_results([group(counter().sse_app(), "/sse")]) == [["2", "5"]] * 3


def test_a_server_without_the_handshake_works_with_a_warning(caplog):
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32601, "message": "no handshake"}}
    app = guarded(
        counter().streamable_http_app(),
        lambda headers, _: "mcp-protocol-version" not in headers and JSONResponse(error, 404),
    )
    assert all_results([group(app, count=1)]) == [["2", "5"]]
    assert "has no sessions, so episodes share any state" in caplog.text


@pytest.mark.parametrize(("status", "totals"), [(404, ["2", "5"]), (503, ["4", "7"])])
def test_a_shared_session_is_replaced_if_it_is_lost_and_not_if_the_server_is_busy(status, totals):
    requests = iter(range(100))
    second_call = 4  # After two requests for the handshake, the list, and the first call.
    app = guarded(counter().streamable_http_app(), lambda *_: next(requests) == second_call and Response(b"", status))
    record = group(app, count=1, shared=True)
    assert all_results([record]) == [totals]
    assert record.metrics == {"num_infrastructure_retries": 1}


@pytest.mark.parametrize(("path", "words"), [("/private", "answered 401 Unauthorized"), ("/wrong", "Not Found")])
def test_a_server_that_refuses_the_run_says_why(path, words):
    app = guarded(counter().streamable_http_app(), lambda *_: path == "/private" and Response(status_code=401))
    with pytest.raises(ConfigError, match=words):
        group(app, path)
