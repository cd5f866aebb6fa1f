"""An environment as a Gym agent, which plays whole episodes with the configured policy."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from aiohttp import web

from ramet.chat.groups import GROUP_ID
from ramet.data.rows import prompt_of
from ramet.errors import BadInput, Outage
from ramet.gateway.requests import sampling_of
from ramet.integrations.gym.rollouts import ROLLOUT_INDEX, gym_response, gym_rollout
from ramet.integrations.gym.serving.cohorts import Cohorts
from ramet.integrations.gym.serving.resources import aggregate_metrics, task_of
from ramet.records import Completion, Sampling, Score, Task
from ramet.rollout.manager import RolloutManager
from ramet.runtime.http.server import body_of, reply, serving


class AgentServer:
    """`manager` loads the model at its first call. A request's own temperature and top-p replace `sampling`'s."""

    def __init__(
        self,
        name: str,
        manager: Callable[[], Awaitable[RolloutManager]],
        model: str,
        sampling: Sampling,
        *,
        group_size: int,
        cohort_timeout_s: float,
    ) -> None:
        self._name = name
        self._manager = manager
        self._model = model
        self._sampling = sampling
        self._cohorts = Cohorts(self._play, size=group_size, timeout_s=cohort_timeout_s)

    def serving(self, host: str, port: int) -> AbstractAsyncContextManager[str]:
        routes = [
            web.post("/run", self._run),
            web.post("/v1/responses", self._respond),
            web.post("/aggregate_metrics", aggregate_metrics),
        ]
        return serving(routes, host, port)

    async def _run(self, request: web.Request) -> web.Response:
        manager = await self._manager()
        body = await body_of(request)
        task = task_of(manager, self._name, body, secrets.token_hex(8))
        if not manager.routes[self._name].scores_groups:
            return reply(gym_rollout((await self._play([task]))[0], task, self._model))
        # A request holds no rollout yet, so only a group's id can show that it is a repeat.
        content = "" if body.get(GROUP_ID) is not None and body.get(ROLLOUT_INDEX) is not None else task.group_id
        try:
            completion = await self._cohorts.join(body, content, task)
        except Outage as error:
            completion = Completion((), (), Score(), "error", error=str(error), fault="infrastructure")
        return reply(gym_rollout(completion, task, self._model))

    async def _respond(self, request: web.Request) -> web.Response:
        row: dict[str, Any] = {"responses_create_params": await body_of(request)}
        task = Task(secrets.token_hex(8), self._name, prompt_of(row), row)
        (completion,) = await self._play([task])
        if not completion.replies:
            raise BadInput(f"the episode cannot be played without its row: {completion.error}")
        return reply(gym_response(completion, task, self._model))

    async def _play(self, group: Sequence[Task]) -> Sequence[Completion]:
        sampling = sampling_of(group[0].row.get("responses_create_params") or {}, self._sampling)
        record = await (await self._manager()).run(group[0], len(group), sampling)
        return record.completions or [Completion((), (), Score(), "context", error=record.skipped)] * len(group)
