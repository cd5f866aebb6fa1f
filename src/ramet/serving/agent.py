"""An environment as a Gym agent, which plays whole episodes with the configured policy."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from ramet.data.rows import prompt_of
from ramet.errors import BadInput
from ramet.gateway.requests import sampling_of
from ramet.records import Completion, Sampling, Score, Task
from ramet.rollout.gym_form import gym_response, gym_rollout
from ramet.rollout.manager import RolloutManager
from ramet.serving.resources import aggregate_metrics, task_of
from ramet.web.server import body_of, reply, serving


@dataclass(frozen=True, slots=True)
class AgentServer:
    """`manager` loads the model at its first call. A request's own temperature and top-p replace `sampling`'s."""

    name: str
    manager: Callable[[], Awaitable[RolloutManager]]
    model: str
    sampling: Sampling

    def serving(self, host: str, port: int) -> AbstractAsyncContextManager[str]:
        routes = [
            web.post("/run", self._run),
            web.post("/v1/responses", self._respond),
            web.post("/aggregate_metrics", aggregate_metrics),
        ]
        return serving(routes, host, port)

    async def _run(self, request: web.Request) -> web.Response:
        task = task_of(await self.manager(), self.name, await body_of(request), secrets.token_hex(8))
        return reply(gym_rollout(await self._play(task), task, self.model))

    async def _respond(self, request: web.Request) -> web.Response:
        row: dict[str, Any] = {"responses_create_params": await body_of(request)}
        task = Task(secrets.token_hex(8), self.name, prompt_of(row), row)
        if not (completion := await self._play(task)).replies:
            raise BadInput(f"the episode cannot be played without its row: {completion.error}")
        return reply(gym_response(completion, task, self.model))

    async def _play(self, task: Task) -> Completion:
        sampling = sampling_of(task.row.get("responses_create_params") or {}, self.sampling)
        record = await (await self.manager()).run(task, 1, sampling)
        return (
            record.completions[0]
            if record.completions
            else Completion((), (), Score(), "context", error=record.skipped)
        )
