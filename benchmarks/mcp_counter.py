"""A counter as an MCP server on the official SDK, for `mcp_tools.py`. Each session has its own count, from 0 to 2.

It speaks on standard input and output. With `--http` it prints its URL, and serves until its standard input closes.
"""

import argparse
import asyncio
import socket
import sys
from collections import Counter

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("counter", log_level="WARNING")
counts: Counter[str | None] = Counter()


@server.tool()
async def increment_counter(count: int, context: Context) -> int:
    """Add to the counter, and give its value."""
    session = (context.headers or {}).get("mcp-session-id")
    counts[session] += count
    return counts[session] if counts[session] < 2 else counts.pop(session)


async def serve_http(*, json_replies: bool) -> None:
    app = server.streamable_http_app(json_response=json_replies)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        http = uvicorn.Server(uvicorn.Config(app, log_level="warning", backlog=4096))
        serving = asyncio.create_task(http.serve([listener]))
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        http.should_exit = True
        await serving


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--http", choices=["json", "events"], help="how it sends its replies")
    replies = parser.parse_args().http
    if replies:
        asyncio.run(serve_http(json_replies=replies == "json"))
    else:
        server.run()
