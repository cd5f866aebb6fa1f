"""A server with OpenEnv's protocol and its default of one session, which starts quickly and can be made to fail.

An action earns its length. The first to say `die` or `hang` does that, and leaves a file of that name behind.
"""

import asyncio
import os
import sys
from pathlib import Path

from aiohttp import web

sessions = set()


async def schema(request):
    return web.json_response({"action": {"properties": {"say": {"type": "string"}}}})


async def answer(message):
    if message["type"] != "step":
        return {"observation": {"server": os.getpid(), "web": os.environ.get("ENABLE_WEB_INTERFACE")}}
    said = message["data"]["say"]
    if said in ("die", "hang") and not Path(said).exists():
        Path(said).touch()
        await asyncio.sleep(600 * (said == "hang"))
        os._exit(9)
    return {"observation": {}, "reward": len(said), "done": True}


async def session(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    Path("authorization").write_text(request.headers.get("Authorization", ""))
    if sessions or Path("full").exists():
        await socket.send_json({"type": "error", "data": {"code": "CAPACITY_REACHED", "max_sessions": 1}})
        return socket
    sessions.add(socket)
    try:
        async for message in socket:
            if message.json()["type"] == "close":
                break
            data = await answer(message.json())
            await socket.send_json({"type": "observation", "data": data})
    finally:
        sessions.remove(socket)
    return socket


Path(f"{os.getpid()}.pid").touch()
app = web.Application()
app.add_routes([web.get("/schema", schema), web.get("/ws", session)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, shutdown_timeout=0.1)
