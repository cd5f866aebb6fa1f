"""An instant model server for `rollout_rate.py`. It prints its URL, and serves until its standard input closes.

Given tools it calls `increment_counter` twice and then answers. Every reply carries 1,000 prompt ids, in the fields
that spare Gym a call to `/tokenize`.
"""

import asyncio
import sys
import time

from aiohttp import web

from ramet.chat.messages import tool_call
from ramet.runtime.encoding import dumps
from ramet.runtime.http.server import body_of, reply, serving

TOKENS = {
    "prompt_token_ids": list(range(1000, 2000)),
    "generation_token_ids": list(range(16)),
    "generation_log_probs": [-0.5] * 16,
}


def completion(calls_made: int | None) -> bytes:
    message = {"role": "assistant", "content": "\\boxed{B}", **TOKENS}
    if calls_made is not None:
        message |= {
            "content": None,
            "tool_calls": [tool_call(f"call{calls_made}", "increment_counter", '{"count": 1}')],
        }
    choice = {"index": 0, "message": message, "finish_reason": "stop" if calls_made is None else "tool_calls"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 16, "total_tokens": 1016}
    return dumps(
        {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}
    )


async def main() -> None:
    bodies = {calls_made: completion(calls_made) for calls_made in (0, 1, None)}
    first_call: list[float] = []

    async def chat(request: web.Request) -> web.Response:
        first_call[:] = first_call or [time.time()]
        body = await body_of(request)
        made = sum(message["role"] == "tool" for message in body["messages"])
        return web.Response(
            body=bodies[made if body.get("tools") and made < 2 else None], content_type="application/json"
        )

    async def models(_: web.Request) -> web.Response:
        return reply({"object": "list", "data": [{"id": "m", "object": "model"}]})

    async def take_first_call(_: web.Request) -> web.Response:
        return reply(first_call.pop() if first_call else None)

    routes = [
        web.post("/v1/chat/completions", chat),
        web.get("/v1/models", models),
        web.get("/first_call", take_first_call),
    ]
    async with serving(routes) as url:
        print(url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
