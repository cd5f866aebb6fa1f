"""An environment as a Gym resources server.

Only an environment with tools keeps a session, which is a started episode. It is released when it is verified or
closed, or has been idle for the environment's `timeout_s`. A rollout without a session is graded by playing its replies
back. Where a group is scored together, `/verify` holds each rollout until it has the others.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from ramet.chat import responses
from ramet.chat.messages import messages_of, without_token_fields
from ramet.data.rows import prompt_of
from ramet.envs.tools import ToolError, names_of, no_such_tool
from ramet.errors import BadInput, Outage, complaint
from ramet.integrations.gym.rollouts import ROLLOUT_INDEX, aggregate, gym_replies, verdict
from ramet.integrations.gym.serving.cohorts import Cohorts
from ramet.judges.attached import Judge
from ramet.judges.base import response_of
from ramet.records import Completion, Sampling, Score, Task
from ramet.rollout.episode import EpisodeGroup, RecordedEpisode
from ramet.rollout.manager import RolloutManager
from ramet.rollout.replay import Replay
from ramet.runtime.encoding import dumps
from ramet.runtime.http.server import HttpError, body_of, reply, serving
from ramet.runtime.seeds import seed_of

MAX_SESSIONS = 65_536
_MAX_RESPONSES = 1024


@dataclass(slots=True)
class _Session:
    group: EpisodeGroup
    episode: RecordedEpisode
    expiry: asyncio.TimerHandle | None = None


def task_of(manager: RolloutManager, name: str, row: dict[str, Any], group_id: str = "") -> Task:
    prompt = prompt_of(row)
    try:
        manager.routes[name].environment.check_row(row)
    except Exception as error:
        raise HttpError(422, complaint(error)) from error
    return Task(group_id, name, prompt, row)


async def aggregate_metrics(request: web.Request) -> web.Response:
    rollouts = (await body_of(request)).get("verify_responses")
    if not isinstance(rollouts, list) or not all(isinstance(rollout, dict) for rollout in rollouts):
        raise BadInput("verify_responses should be a list of rollouts")
    return reply(aggregate(rollouts))


async def _compare(judge: Judge, request: web.Request) -> web.Response:
    """A whole group, as Gym's `genrm_compare` takes it. An uncompared response gets null; if all are, that is a 503."""
    body = await body_of(request)
    conversation = messages_of(body.get("conversation_history"), "conversation_history")
    objects = body.get("response_objs")
    reference = str(body["reference"]) if body.get("reference") else None
    if not isinstance(objects, list) or len(objects) > _MAX_RESPONSES:
        raise BadInput(f"response_objs should be a list of at most {_MAX_RESPONSES} responses")
    group = [response_of(gym_replies({"response": each})) for each in objects]
    result: dict[str, Any] = {"rewards": [], "comparison_results": None, "metrics": None}
    if group:
        found = await judge.compare(conversation, group, body.get("principle"), reference)
        if all(reward is None for reward in found.rewards):
            raise HttpError(503, f"the judge {judge.name} scored no response: {found.error or 'it has no verdict'}")
        result["rewards"] = found.rewards
        if len(group) > 1:
            result |= {"comparison_results": found.verdicts, "metrics": found.metrics, "error": found.error}
    return reply(result)


class ResourcesServer:
    """Its rewards are raw, judges' included. Shaping belongs to whoever trains, or it could be applied twice."""

    def __init__(self, name: str, manager: RolloutManager, *, group_size: int, cohort_timeout_s: float) -> None:
        self._cohorts = Cohorts(self._score, size=group_size, timeout_s=cohort_timeout_s, discard=self._release)
        self._name = name
        self._manager = manager
        self._route = manager.routes[name]
        self._runner = self._route.environment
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
            *(web.post("/compare", partial(_compare, judge)) for judge in self._route.judges[:1]),
            web.post("/{tool}", self._tool),
        ]
        try:
            async with serving(routes, host, port, cookie=self._set_cookie) as url:
                yield url
        finally:
            await self._cohorts.close()
            for key in list(self._sessions):
                self._drop(key)
            await asyncio.gather(*self._releases)

    def _id(self, request: web.Request) -> str:
        given = request.cookies.get(self._cookie, "")
        is_valid = given.isalnum() and len(given) == 32
        return str(request.setdefault("session", given if is_valid else secrets.token_hex(16)))

    def _set_cookie(self, request: web.Request) -> str:
        return f"{self._cookie}={self._id(request)}; Path=/; HttpOnly"

    async def _seed(self, request: web.Request) -> web.Response:
        task = task_of(self._manager, self._name, await body_of(request))
        if not self._runner.runs_tools:
            return reply({"ramet_groups": self._route.scores_groups})
        if len(self._sessions) >= MAX_SESSIONS:
            raise HttpError(503, f"{MAX_SESSIONS} sessions are open already")
        # Always a new id: a client with one cookie jar for many episodes must not make them share their state.
        key = request["session"] = secrets.token_hex(16)
        group, (episode,) = self._manager.begin(task, [Replay(())], Sampling())
        session = self._sessions[key] = _Session(group, episode)
        self._keep(key, session)
        try:
            await self._runner.begin(episode)
        except BaseException:
            self._drop(key)
            raise
        return reply({"ramet_tools": episode.tools, "ramet_groups": self._route.scores_groups})

    async def _tool(self, request: web.Request) -> web.Response:
        name = request.match_info["tool"]
        key = self._id(request)
        session = self._sessions.get(key)
        if session is None:
            if not self._runner.runs_tools:
                raise HttpError(404, f"there is no tool {name!r:.60}")
            raise HttpError(408, "this session was never seeded, or has ended")
        self._keep(key, session)
        declared = names_of(session.episode.tools)
        try:
            if name not in declared:
                raise no_such_tool(name, declared)
            text = await self._runner.call_tool(session.episode, name, await body_of(request))
        except ToolError as error:
            session.episode.tool_errors += 1
            return web.Response(text=error.for_model(), status=422 if name in declared else 404)
        return web.Response(text=text)

    async def _verify(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        replies = gym_replies(body)
        session = self._take(self._id(request))
        if session is None:
            row = {key: value for key, value in body.items() if key != "response"}
            task = task_of(self._manager, self._name, row)
            group, (episode,) = self._manager.begin(task, [Replay(replies)], Sampling())
            session = _Session(group, episode)
        else:
            session.episode.adopt(replies)
            session.episode.messages += map(without_token_fields, responses.output_messages(body["response"]))
            session.episode.close()
        if not self._route.scores_groups:
            return reply(body | (await self._score([session]))[0])
        # Siblings may well say the same, so only an index or an id can show that a request is a repeat.
        named = body.get(ROLLOUT_INDEX) is not None or body["response"].get("id")
        content = f"{seed_of(dumps(body['response'])):x}" if named else secrets.token_hex(8)
        try:
            return reply(body | await self._cohorts.join(body, content, session))
        except Outage as error:
            return reply(body | verdict(Completion((), (), Score(), error=str(error), fault="infrastructure")))

    async def _score(self, sessions: Sequence[_Session]) -> list[dict[str, Any]]:
        episodes = [session.episode for session in sessions]
        for index, episode in enumerate(episodes):
            episode.index = index
        record = await self._manager.score(await self._manager.conclude(sessions[0].group, episodes))
        if record.skipped:
            raise BadInput(record.skipped)
        return list(map(verdict, record.completions))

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
        session = self._take(key)
        if session is not None:
            self._release(session)

    def _release(self, session: _Session) -> None:
        release = asyncio.create_task(self._manager.release(session.group, [session.episode]))
        self._releases.add(release)
        release.add_done_callback(self._releases.discard)
