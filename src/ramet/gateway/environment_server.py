"""The process behind `server: true`. It plays whole groups, whose model calls go back to the run's gateway."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from typing import Any

from aiohttp import web

from ramet.chat.constraints import constrained, request_fields
from ramet.engines.base import ChatClient
from ramet.envs.loading import EnvironmentLoader
from ramet.envs.settings import EnvironmentSettings
from ramet.envs.user_code import LocalCode
from ramet.errors import BadInput, EpisodeOver, OutOfContext, RequestFailed, as_not_scored, complaint
from ramet.ids import Ids
from ramet.records import Prompt, Reply, Sampling, Task, Turn
from ramet.rollout.episode import Route
from ramet.rollout.manager import RolloutManager
from ramet.rollout.replay import NoModel
from ramet.runtime.coroutines import run_async
from ramet.runtime.http.client import Client
from ramet.runtime.http.server import body_of, reply, serving
from ramet.runtime.processes.jobs import run_job


class _GatewayClient(ChatClient):
    """The run decides the sampling, the seed and the limits, so none of them is sent."""

    def __init__(self, gateway: Client, rollout: str, *, ordered: bool) -> None:
        self.closing: asyncio.Task[Any] | None = None
        self._gateway = gateway
        self._path = f"/rollouts/{rollout}"
        self._ordered = ordered

    async def reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        request = {"messages": prompt.messages, "tools": prompt.tools, **request_fields(prompt)}
        try:
            answer = await self._gateway.post(f"{self._path}/call", request)
            if answer.status == 400:
                error = json.loads(answer.body)["error"]
                kinds = {"context_length_exceeded": OutOfContext, "max_turns_exceeded": EpisodeOver}
                raise kinds.get(error["code"], BadInput)(error["message"])
            body = answer.json()
        except RequestFailed as failure:
            raise as_not_scored(failure) from failure
        return Reply(body["message"], Turn(Ids(), Ids(), (), (), body["finish_reason"], tuple(body["usage"])))

    def close(self) -> None:
        """Tell the run, or its next batch would wait while this episode is scored."""
        if self._ordered and self.closing is None:
            self.closing = asyncio.create_task(self._gateway.post(f"{self._path}/close", {}))


async def _serve(job: dict[str, Any]) -> None:
    own = {"server": False, "requirements": None, "max_concurrency": None}
    name = job["name"]
    settings = EnvironmentSettings.model_validate(job["settings"] | own)
    async with AsyncExitStack() as stack:
        runner = EnvironmentLoader(stack, LocalCode()).load(name, settings)
        await runner.open_toolsets()
        route = Route(runner, NoModel(), sys.maxsize, settings.timeout_s, settings.group_timeout_s)
        manager = RolloutManager({name: route}, seed=0)
        gateway = Client(job["gateway_url"], "the gateway", connections=None, timeout_s=None)
        stack.push_async_callback(gateway.close)

        async def run_group(request: web.Request) -> web.Response:
            body = await body_of(request)
            clients = [_GatewayClient(gateway, rollout, ordered=body["ordered"]) for rollout in body["rollouts"]]
            prompt = constrained(Prompt(tuple(body["messages"]), tuple(body["tools"])), body["constraints"])
            task = Task("", name, prompt, body["row"])
            results = await _play(manager, task, clients, body["indices"])
            return reply({"results": results, "together": runner.scores_together})

        await stack.enter_async_context(serving([web.post("/run_group", run_group)], port=job["port"]))
        await asyncio.Event().wait()


async def _play(
    manager: RolloutManager, task: Task, clients: list[_GatewayClient], indices: list[int]
) -> list[dict[str, Any]]:
    try:
        manager.routes[task.env].environment.check_row(task.row)
    except Exception as error:
        return [{"error": f"the row is refused: {complaint(error)}"}] * len(clients)
    group, episodes = manager.begin(task, clients, Sampling())
    for episode, index in zip(episodes, indices, strict=True):
        episode.index = index
    record = await manager.conclude(group, episodes)
    await asyncio.gather(*(client.closing for client in clients if client.closing), return_exceptions=True)
    names = ("messages", "tool_errors", "score", "error", "fault")
    results = [{name: getattr(completion, name) for name in names} for completion in record.completions]
    return results or [{"error": record.skipped}] * len(clients)


if __name__ == "__main__":
    run_job(lambda job: run_async(_serve(job)))
