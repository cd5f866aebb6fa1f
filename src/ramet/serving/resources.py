"""An environment as a Gym resources server.

Only an environment with tools keeps a session, which is a started episode. It is released when it is verified or
closed, or has been idle for the environment's `timeout_s`. A rollout without a session is graded by playing its replies
back.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from ramet.chat import responses
from ramet.chat.messages import without_token_fields
from ramet.data.rows import prompt_of
from ramet.envs.tools import ToolError
from ramet.errors import BadInput, complaint
from ramet.records import PromptGroupRecord, Sampling, Task
from ramet.rollout.episode import Group, RecordedEpisode
from ramet.rollout.gym_form import aggregate, gym_replies, verdict
from ramet.rollout.manager import RolloutManager
from ramet.rollout.replay import Replay
from ramet.web.server import Refusal, body_of, reply, serving

MAX_SESSIONS = 65_536


@dataclass(slots=True)
class _Session:
    group: Group
    episode: RecordedEpisode
    expiry: asyncio.TimerHandle | None = None


def task_of(manager: RolloutManager, name: str, row: dict[str, Any], group_id: str = "") -> Task:
    prompt = prompt_of(row)
    try:
        manager.routes[name].environment.check_row(row)
    except Exception as error:
        raise Refusal(422, complaint(error)) from error
    return Task(group_id, name, prompt, row)


async def aggregate_metrics(request: web.Request) -> web.Response:
    rollouts = (await body_of(request)).get("verify_responses")
    if not isinstance(rollouts, list) or not all(isinstance(rollout, dict) for rollout in rollouts):
        raise BadInput("verify_responses should be a list of rollouts")
    return reply(aggregate(rollouts))


class ResourcesServer:
    def __init__(self, name: str, manager: RolloutManager) -> None:
        self._name = name
        self._manager = manager
        self._route = manager.routes[name]
        self._environment = self._route.environment
        self._cookie = f"ramet_{secrets.token_hex(4)}"
        self._sessions: dict[str, _Session] = {}
        self._releases: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[str]:
        routes = [
            web.post("/seed_session", self._seed),
            web.post("/verify", self._verify),
            web.post("/close_session", self._close),
            web.post("/aggregate_metrics", aggregate_metrics),
            web.get("/reverify_mode", self._reverify_mode),
            web.post("/{tool}", self._tool),
        ]
        try:
            async with serving(
                routes, host, port, cookie=lambda r: f"{self._cookie}={self._id(r)}; Path=/; HttpOnly"
            ) as url:
                yield url
        finally:
            for key in list(self._sessions):
                self._drop(key)
            await asyncio.gather(*self._releases)

    def _id(self, request: web.Request) -> str:
        given = request.cookies.get(self._cookie, "")
        key: str = request.setdefault(
            "session", given if given.isalnum() and len(given) == 32 else secrets.token_hex(16)
        )
        return key

    async def _seed(self, request: web.Request) -> web.Response:
        task = task_of(self._manager, self._name, await body_of(request))
        if not self._environment._runs_tools:
            return reply({})
        if len(self._sessions) >= MAX_SESSIONS:
            raise Refusal(503, f"{MAX_SESSIONS} sessions are open already")
        # Always a new id: a client with one cookie jar for many episodes must not make them share their state.
        key = request["session"] = secrets.token_hex(16)
        group, (episode,) = self._manager.begin(task, [Replay(())], Sampling())
        session = self._sessions[key] = _Session(group, episode)
        self._keep(key, session)
        try:
            await self._environment._begin(episode)
        except BaseException:
            self._drop(key)
            raise
        return reply({"ramet_tools": episode.tools})

    async def _tool(self, request: web.Request) -> web.Response:
        name, key = request.match_info["tool"], self._id(request)
        if (session := self._sessions.get(key)) is None:
            if not self._environment._runs_tools:
                raise Refusal(404, f"there is no tool {name!r:.60}")
            raise Refusal(408, "this session was never seeded, or has ended")
        self._keep(key, session)
        declared = [tool["function"]["name"] for tool in session.episode.tools]
        try:
            if name not in declared:
                raise ToolError(f"there is no tool {name!r:.60}; the tools are {', '.join(declared)}")
            text = await self._environment._call_tool(session.episode, name, await body_of(request))
        except ToolError as error:
            session.episode.tool_errors += 1
            return web.Response(text=error.for_model(), status=422 if name in declared else 404)
        return web.Response(text=text)

    async def _verify(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        replies = gym_replies(body)
        if (session := self._take(self._id(request))) is None:
            row = {key: value for key, value in body.items() if key != "response"}
            record = await self._manager.run_on(task_of(self._manager, self._name, row), [Replay(replies)], Sampling())
        else:
            record = await self._score(session, body)
        if record.skipped:
            raise BadInput(record.skipped)
        return reply(body | verdict(record.completions[0]))

    async def _score(self, session: _Session, body: dict[str, Any]) -> PromptGroupRecord:
        episode = session.episode
        episode.adopt(gym_replies(body))
        episode.messages += map(without_token_fields, responses.output_messages(body["response"]))
        episode.close()
        return await self._manager.conclude(session.group, [episode])

    async def _close(self, request: web.Request) -> web.Response:
        self._drop(self._id(request))
        return reply({})

    async def _reverify_mode(self, _: web.Request) -> web.Response:
        return reply("stateless")

    def _keep(self, key: str, session: _Session) -> None:
        if session.expiry is not None:
            session.expiry.cancel()
        session.expiry = asyncio.get_running_loop().call_later(self._route.timeout_s or 600, self._drop, key)

    def _take(self, key: str) -> _Session | None:
        session = self._sessions.pop(key, None)
        if session is not None and session.expiry is not None:
            session.expiry.cancel()
        return session

    def _drop(self, key: str) -> None:
        if (session := self._take(key)) is not None:
            release = asyncio.create_task(self._manager.release(session.group, [session.episode]))
            self._releases.add(release)
            release.add_done_callback(self._releases.discard)
