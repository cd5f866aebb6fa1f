"""Keep-alives, and clients that hang up or retry. The engine answers only when a test lets it."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager

import pytest
from aiohttp import web
from yarl import URL

from ramet.errors import Outage
from ramet.runtime.http import keepalive
from ramet.runtime.http.relay import RETRY_HEADER, Relay
from ramet.runtime.http.server import serving
from support.engines import ScriptedEngine
from support.gateway import HELLO, calling, events_of, played_by

REQUESTS = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "Hello"},
    "responses": {"input": "Hello"},
    "messages": {"messages": HELLO, "max_tokens": 20},
}


class HeldEngine(ScriptedEngine):
    """Each call waits in `held` for a result, which lets it go on, or for an error."""

    def __init__(self):
        super().__init__()
        self.held = asyncio.Queue()

    async def generate(self, request):
        gate = asyncio.get_running_loop().create_future()
        self.held.put_nowait(gate)
        await gate
        return await super().generate(request)

    async def answer(self):
        (await self.held.get()).set_result(None)


@pytest.fixture(autouse=True)
def frequent_keep_alives(monkeypatch):
    monkeypatch.setattr(keepalive, "_PERIOD_S", 0.005)


@asynccontextmanager
async def relayed(http):
    """As an environment shard's servers reach the gateway."""
    url = URL(http.url)

    async def pass_on(request):
        return await relay.stream(request, f"{url.origin()}{request.raw_path}")

    routes = [web.post("/{_:.+}", pass_on)]
    async with aclosing(Relay()) as relay, serving(routes) as near, calling(near + url.path) as through_relay:
        yield through_relay


async def await_keep_alives(response):
    for _ in range(2):
        assert await response.content.readuntil(b"\n\n") in (
            b": keep-alive\n\n",
            b'event: ping\ndata: {"type":"ping"}\n\n',
        )


async def hang_up(http, engine, body, after=0, **headers):
    """Leave once the engine has made so many replies and holds the next."""
    asking = asyncio.create_task(http.post("chat/completions", body, **headers))
    for _ in range(after):
        await engine.answer()
    gate = await engine.held.get()
    asking.cancel()
    await asyncio.wait([gate])
    assert gate.cancelled()


async def answered(http, engine, body, **headers):
    choices = asyncio.create_task(http.post("chat/completions", body, **headers))
    for _ in range(body.get("n", 1)):
        await engine.answer()
    return [choice["message"]["content"] for choice in (await choices)["choices"]]


@pytest.mark.parametrize("route", REQUESTS)
def test_a_stream_is_kept_alive_in_the_engine_in_a_queue_and_through_a_relay(route):
    request = REQUESTS[route] | {"stream": True}

    async def agent(http):
        async with relayed(http) as far, http.send(route, request) as first, far.send(route, request) as second:
            for response in (first, second):
                await await_keep_alives(response)
            for number, response in enumerate((first, second)):
                await engine.answer()
                assert f"reply {number}" in json.dumps(events_of((await response.content.read()).decode()))

    engine = HeldEngine()
    assert len(played_by(agent, engine).turns) == 2


@pytest.mark.parametrize("route", REQUESTS)
def test_a_late_error_comes_in_the_stream_and_is_not_the_models_fault(route):
    async def agent(http):
        async with http.send(route, REQUESTS[route] | {"stream": True}) as response:
            await await_keep_alives(response)
            (await engine.held.get()).set_exception(Outage("the engine is gone"))
            last = events_of((await response.content.read()).decode())[-1]
        assert last["error"]["message"] == "the engine is gone"
        assert last["error"]["type"] == ("api_error" if route == "messages" else "server_error")
        assert last.get("type") == ("error" if route in ("messages", "responses") else None)

    engine = HeldEngine()
    completion = played_by(agent, engine)
    assert (completion.reward, completion.fault) == (None, "infrastructure")


def test_an_error_that_is_known_at_once_keeps_its_status_in_a_stream():
    async def agent(http):
        long = {"messages": [{"role": "user", "content": "x" * 300}], "stream": True}
        assert "messages should be" in await http.complaint("chat/completions", long | {"messages": 1})
        options = {"stream_options": {"continuous_usage_stats": True}}
        assert "stream_options.continuous_usage_stats" in await http.complaint("chat/completions", long | options)
        assert "context length" in await http.complaint("chat/completions", long)
        assert "max_rollout_turns" in await http.complaint("messages", long)

    played_by(agent, HeldEngine(), max_turns=1)


@pytest.mark.parametrize("announces_timeout", [True, False])
def test_a_plain_call_gets_interim_responses_if_its_client_is_known_to_read_them(announces_timeout):
    async def ask(http):
        url = URL(http.url)
        body = json.dumps({"messages": HELLO})
        headers = ["Host: localhost", "Connection: close", f"Content-Length: {len(body)}"]
        headers += [f"{keepalive.READ_TIMEOUT_HEADER}: 600"] * announces_timeout
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write("\r\n".join([f"POST {url.path}/chat/completions HTTP/1.1", *headers, "", body]).encode())
        gate = await engine.held.get()
        if announces_timeout:
            assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 102 Processing\r\n\r\n"
        await asyncio.sleep(0.02)
        gate.set_exception(Outage("the engine is gone"))
        rest = await reader.read()
        writer.close()
        assert b"HTTP/1.1 502" in rest and (announces_timeout or rest.startswith(b"HTTP/1.1 502"))

    async def agent(http):
        await ask(http)
        async with relayed(http) as far:
            await ask(far)

    engine = HeldEngine()
    assert played_by(agent, engine).fault == "infrastructure"


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_hung_up_on_is_not_trained_and_takes_no_turn(stream):
    request = {"messages": HELLO, "n": 2}

    async def agent(http):
        async with relayed(http) as far:
            for way in (http, far):
                await hang_up(way, engine, request | {"stream": stream}, after=1)
        assert await answered(http, engine, request) == ["reply 3", "reply 2"]

    engine = HeldEngine()
    completion = played_by(agent, engine, max_turns=1)
    assert [reply.message["content"] for reply in completion.replies] == ["reply 2", "reply 3"]
    assert completion.end_reason == "completed" and engine.requests[0].seed == engine.requests[2].seed


def test_an_agent_that_always_hangs_up_is_stopped_and_not_scored():
    async def agent(http):
        await answered(http, engine, {"messages": HELLO})
        for _ in range(8):
            await hang_up(http, engine, {"messages": HELLO})
        await http.post("chat/completions", {"messages": HELLO}, 502)

    engine = HeldEngine()
    completion = played_by(agent, engine)
    assert completion.fault == "infrastructure" and "hung up on 8 model calls" in completion.error


def test_a_retry_gets_the_reply_that_it_missed_but_a_repeat_gets_its_own():
    request = {"messages": HELLO}
    first, retry = {RETRY_HEADER: "0"}, {RETRY_HEADER: "1"}

    async def agent(http):
        assert await answered(http, engine, request, **first) == ["reply 0"]
        async with relayed(http) as far:
            assert (await far.post("chat/completions", request, **retry))["choices"][0]["message"][
                "content"
            ] == "reply 0"
        assert await answered(http, engine, request, **first) == ["reply 1"]
        await hang_up(http, engine, request, **first)
        assert await answered(http, engine, request, **retry) == ["reply 2"]

    engine = HeldEngine()
    assert len(played_by(agent, engine).turns) == 3
