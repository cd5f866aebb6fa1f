"""A request's deadline counts silence, and not the length of its reply. The server is a script."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from aiohttp import web

from ramet import RunError
from ramet.engines.base import Request
from ramet.engines.vllm.engine import VllmEngine
from ramet.engines.vllm.replica import Replica, Weights
from ramet.errors import Unreachable
from ramet.records import Sampling
from ramet.runtime.http.client import Client
from ramet.runtime.http.relay import Relay
from ramet.runtime.http.server import serving
from support.vllm import events

SILENCE_S = 0.5
LONG = 30
"""So many tokens take three times that."""


def request(tokens):
    return Request((1, 2), tokens, Sampling(1), seed=0)


async def write_tokens(response, count, *, stop_after=None):
    choice = {"token_ids": range(count), "logprobs": {"token_logprobs": [-1.0] * count}, "finish_reason": "length"}
    for event in list(events(choice))[:stop_after]:
        await response.write(event)
        await asyncio.sleep(SILENCE_S / 10)


def against(script, calls, *, relayed=False):
    """`script` writes the stream for a number of tokens, and `calls` is given the replica. Also gives those numbers."""
    asked = []

    async def complete(incoming):
        asked.append((await incoming.json())["max_tokens"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(incoming)
        await script(response, asked[-1])
        return response

    async def obey(_):
        return web.json_response({"success": True, "data": [{"id": "m"}]})

    async def main():
        async with AsyncExitStack() as stack:
            routes = [web.post("/v1/completions", complete), web.route("*", "/{_:.+}", obey)]
            url = behind = await stack.enter_async_context(serving(routes))
            if relayed:
                relay = Relay()
                stack.push_async_callback(relay.aclose)

                async def pass_on(incoming):
                    return await relay.stream(incoming, behind + incoming.raw_path)

                url = await stack.enter_async_context(serving([web.route("*", "/{_:.+}", pass_on)]))
            client = Client(url, "vLLM", timeout_s=SILENCE_S)
            stack.push_async_callback(client.close)
            return await calls(Replica(client, client, silence_s=SILENCE_S))

    return asyncio.run(main()), asked


def test_a_long_reply_and_one_that_waits_behind_it_are_asked_for_once():
    """Through the relay of Ray Serve's replicas. The engine counts as busy all along, for the stall watchdog."""
    room, seen = asyncio.Lock(), set()

    async def one_at_a_time(response, count):
        async with room:
            await write_tokens(response, count)

    async def calls(replica):
        engine = VllmEngine([replica], frozenset(), None, 1, None)
        both = asyncio.gather(engine.generate(request(LONG)), engine.generate(request(2)))
        while not (await asyncio.wait([both], timeout=SILENCE_S / 10))[0]:
            seen.add(engine.busy_seconds)
        return both.result()

    (long, short), asked = against(one_at_a_time, calls, relayed=True)
    assert (long.token_ids, short.token_ids, asked) == (tuple(range(LONG)), (0, 1), [LONG, 2]) and len(seen) > 5


def test_a_hung_reply_fails_although_later_ones_go_on_and_its_stream_is_kept_alive():
    async def hangs_on_five(response, count):
        await write_tokens(response, count, stop_after=2 if count == 5 else None)
        while count == 5:
            await response.write(b": keep-alive\n\n")
            await asyncio.sleep(SILENCE_S / 10)

    async def calls(replica):
        hung = asyncio.create_task(replica.generate(request(5), frozenset()))
        while not hung.done():
            await replica.generate(request(2), frozenset())
        return hung.result()

    with pytest.raises(Unreachable, match=r"gave no token for 0\.5 s"):
        against(hangs_on_five, calls)


def test_a_request_may_be_silent_while_the_server_loads_weights():
    loaded = asyncio.Event()

    async def paused(response, count):
        await loaded.wait()
        await write_tokens(response, count)

    async def calls(replica):
        sampling = asyncio.create_task(replica.generate(request(2), frozenset()))
        await replica.load(Weights(1, Path(), is_adapter=False), lambda: asyncio.sleep(1.5 * SILENCE_S))
        loaded.set()
        return await sampling

    assert against(paused, calls)[0].token_ids == (0, 1)


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [(None, Unreachable, "no finish"), (500, Unreachable, "answered 500.*why"), (400, RunError, "answered 400.*why")],
    ids=["cut short", "engine died", "refused"],
)
def test_a_stream_that_ends_badly_is_no_reply(code, error, words):
    async def fails(response, count):
        await write_tokens(response, count, stop_after=1)
        if code:
            await response.write(f"data: {json.dumps({'error': {'message': 'why', 'code': code}})}\n\n".encode())

    with pytest.raises(error, match=words):
        against(fails, lambda replica: replica.generate(request(3), frozenset()))
