"""A Gym resources server as an environment. Ramet plays the part of Gym's `simple_agent`."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from urllib.parse import quote

from ramet.chat import responses
from ramet.chat.calls import all_as_served, as_served
from ramet.chat.messages import tools_of
from ramet.envs.base import Reward
from ramet.envs.runner import ManagedEpisode, Runner
from ramet.envs.tool_faults import ToolFaults
from ramet.envs.tools import ServerToolError, ToolError
from ramet.errors import REWARD_RAISED, Outage, RewardRaised, Unreachable, error_of
from ramet.integrations.gym.rollouts import group_fields
from ramet.records import Row, Score
from ramet.runtime.http.client import Client, HttpResponse
from ramet.runtime.servers.launcher import Fleet

_PROTOCOL_ROUTES = {"verify", "seed_session", "close_session", "aggregate_metrics"}
_NOT_DETAILS = {"responses_create_params", "response", "reward", "reward_components", "mask_sample", "agent_ref"}


class GymResources(Runner):
    """`client` is set once the server's address is known. With a `fixed_reward`, nothing is verified.

    A server that `verifies_groups` holds a rollout until it has the whole group. Each episode runs `in_progress`.
    """

    client: Client
    fleet = Fleet()

    runs_tools = True
    scores_again = False
    _is_ramet = False
    """Ramet's own servers understand invalid calls. Any other server gets what vLLM would have given it."""

    def __init__(
        self,
        concurrency: int,
        fixed_reward: float | None = None,
        in_progress: Callable[[ManagedEpisode], AbstractContextManager[object]] = nullcontext,
        *,
        verifies_groups: bool = False,
    ) -> None:
        self._slots = asyncio.Semaphore(concurrency)
        self._faults = ToolFaults()
        self._fixed_reward = fixed_reward
        self._in_progress = in_progress
        self.scores_together = verifies_groups

    async def run_episode(self, episode: ManagedEpisode) -> Any:
        with self._in_progress(episode):
            # The slot is given back before verifying: a verifier may wait until it has the whole group.
            async with episode.queued(self._slots):
                await self.play(episode)
            return await self.score_within_timeout(episode)

    async def start(self, episode: ManagedEpisode) -> None:
        request = responses.request_of(episode.row, episode.messages, episode.tools)
        row = episode.row | {"responses_create_params": request}
        episode.state |= {"row": row, "opening": len(episode.messages), "cookies": {}, "deaths": self.fleet.deaths}
        seeded = (await self._post(episode, "/seed_session", row)).json()
        if isinstance(seeded, dict):
            # Only Ramet's own servers say these things.
            episode.tools = episode.tools or list(tools_of(seeded.get("ramet_tools")))
            self.scores_together |= bool(seeded.get("ramet_groups"))
            self._is_ramet = any(key.startswith("ramet_") for key in seeded)

    async def rollout(self, episode: ManagedEpisode) -> None:
        while True:
            await episode.generate()
            reply = episode.messages[-1] if self._is_ramet else as_served(episode.messages[-1])
            if episode.truncated or not reply.get("tool_calls"):
                return
            await self.run_tools(episode)

    async def score(self, episode: ManagedEpisode) -> Reward:
        if self._fixed_reward is not None:
            return self._fixed_reward
        played = episode.messages[episode.state["opening"] :]
        output = responses.items_of(played if self._is_ramet else all_as_served(played))
        tools = episode.tools
        response = responses.response(output, episode.replies, model="policy", tools=tools, cut_short=episode.truncated)
        body = episode.state["row"] | group_fields(episode) | {"response": response}
        answer = await self._post(episode, "/verify", body)
        return score_of(answer.json(), episode.row)

    async def call_tool(self, episode: ManagedEpisode, name: str, arguments: dict[str, Any]) -> str:
        if name in _PROTOCOL_ROUTES or not name.strip("."):
            raise ToolError(f"{name} cannot be called")
        answer = await self._post(episode, f"/{quote(name, safe='')}", arguments)
        if answer.status < 400:
            self._faults.succeeded(name)
            return answer.text
        if self._faults.shows_status(answer.status, name, arguments, episode.suspect_calls):
            raise ServerToolError(answer.text)
        raise Unreachable(answer.complaint())

    async def _post(self, episode: ManagedEpisode, path: str, body: Any) -> HttpResponse:
        """Never repeated within an episode, as each of these calls may change the session."""
        answer = await self.client.post(path, body, cookies=episode.state["cookies"])
        check_unbroken(self.fleet, episode.state["deaths"])
        episode.state["cookies"] |= answer.cookies
        return answer


def check_unbroken(fleet: Fleet, deaths: int) -> None:
    """A restarted server has lost its sessions, and would go on as if the episode had done nothing."""
    if fleet.deaths != deaths:
        raise Outage("a server was restarted during the episode")


def score_of(reply: Any, row: Row) -> Score:
    """From the reply of `/verify` or `/run`. Its numbers are metrics, unless they only echo the row."""
    if not isinstance(reply, dict) or "reward" not in reply:
        raise Outage(f"the server's reply has no reward: {reply!r:.200}")
    masked = reply.get("mask_sample") or (reply.get("instance_config") or {}).get("mask_sample")
    fault = reply.get("_ng_failure_class")
    if masked or fault:
        keys = ("_ng_failure_class", "failure_kind", "_ng_failure_judge_error", "failure_reason")
        reasons = dict.fromkeys(str(reply[key]) for key in keys if reply.get(key))
        message = f"the server marks this rollout as unusable: {': '.join(reasons) or 'mask_sample':.300}"
        if reply.get(REWARD_RAISED):
            raise RewardRaised(message, f"{reply.get('failure_reason')}. The server's log has the traceback.")
        raise error_of("infrastructure" if fault == "judge_failed" else fault, message)
    details = {
        key: value
        for key, value in reply.items()
        if key not in _NOT_DETAILS
        and not key.startswith(("_", "ng_", "failure_"))
        and (key not in row or row[key] != value)
    }
    metrics = {key: value for key, value in details.items() if isinstance(value, int | float)}
    return Score(reply["reward"], reply.get("reward_components") or {}, metrics, details)
