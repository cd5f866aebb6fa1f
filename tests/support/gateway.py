"""An agent that calls a real gateway by plain HTTP, in the test's own event loop."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from ramet.gateway.agents import AgentRunner
from ramet.gateway.callers import UnrecordedCaller
from ramet.gateway.server import Gateway
from ramet.gateway.services import Services
from ramet.records import Sampling
from ramet.runtime.servers.launcher import Fleet
from support.engines import ScriptedEngine
from support.models import TOOL_TEMPLATE, tiny_tokenizer
from support.rollouts import manager_for, model_for, task

HELLO = [{"role": "user", "content": "Hello"}]


class Http:
    def __init__(self, session, url):
        self.session = session
        self.url = url

    def send(self, path, body, **headers):
        return self.session.post(f"{self.url}/{path}", json=body, headers=headers)

    async def post(self, path, body, status=200, **headers):
        """The answer, or a stream's events."""
        async with self.send(path, body, **headers) as response:
            text = await response.text()
        assert response.status == status, text
        return events_of(text) if response.content_type == "text/event-stream" else json.loads(text)

    async def complaint(self, path, body):
        return (await self.post(path, body, 400))["error"]["message"]


def events_of(text):
    """The data of each event, whose name has to be its type."""
    events = []
    for block in filter(None, text.split("\n\n")):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events


def scripted(*replies):
    """An engine that gives these replies, the last of them for good."""
    return ScriptedEngine(lambda _, call: replies[min(call, len(replies) - 1)])


@asynccontextmanager
async def calling(url):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=60)) as session:
        yield Http(session, url)


def played_by(agent, engine, *, gateway=None, one_task=None, **options):
    """The rollout of `await agent(http)`, whose assertions are the test's."""
    gateway = gateway or Gateway()
    failures = []

    async def play(url, _):
        async with calling(url) as http:
            try:
                await agent(http)
            except Exception as failure:
                failures.append(failure)

    async def main():
        runner = AgentRunner(play, 1, lambda answer, row: 1.0, together=False)
        async with gateway.serving() as url:
            await runner.connect(Services(gateway, url, {}, True, Fleet(), Path("logs")))
            manager = manager_for(runner, engine, **{"tokenizer": tiny_tokenizer(TOOL_TEMPLATE), **options})
            return await manager.run(one_task or task(), 1, Sampling(), infra_attempts=1)

    record = asyncio.run(main())
    if failures:
        raise failures[0]
    return next(iter(record.completions), None)


def outside_a_rollout(client, engine, *, token=None, **options):
    """Run `await client(http)` against a gateway like that of `ramet serve`."""
    model = model_for(engine, **{"tokenizer": tiny_tokenizer(TOOL_TEMPLATE), **options})

    async def caller(body):
        return UnrecordedCaller.of(body, model.open(ordered=False), Sampling())

    async def main():
        async with Gateway("policy", caller).serving(token=token) as url, calling(f"{url}/v1") as http:
            await client(http)

    asyncio.run(main())


def continues(later, earlier):
    """Whether the later turn's prompt starts with all of the earlier turn's ids."""
    return later.kept_from(earlier) == len(earlier.prompt_ids) + len(earlier.token_ids)
