"""Environments whose episodes an agent plays, through an OpenAI-style base URL of its own for each."""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ramet.envs.base import Environment, Episode, Reward, managed
from ramet.envs.calling import call
from ramet.envs.functions import score_alone, score_together
from ramet.errors import NotScored, is_outage
from ramet.gateway.services import Services
from ramet.runtime.encoding import dumps
from ramet.runtime.processes.child import Command, Output, run
from ramet.runtime.servers.supervisor import ServerSpec

Agent: TypeAlias = Callable[[str, Episode], Awaitable[Any]]


class AgentRunner(Environment):
    """An agent's result is the answer if it is text, and the reward if there is no reward function."""

    def __init__(self, agent: Agent, concurrency: int, reward: Callable[..., Any] | None, *, together: bool) -> None:
        self._agent = agent
        self._slots = asyncio.Semaphore(concurrency)
        self._reward = reward
        self.scores_together = together

    def entries(self, gateway_url: str) -> Sequence[ServerSpec]:
        return ()

    async def connect(self, services: Services) -> None:
        self._services = services

    async def rollout(self, episode: Episode) -> None:
        played = managed(episode)
        async with played.queued(self._slots):
            with self._services.gateway.admitting(played) as rollout:
                try:
                    url = f"{self._services.gateway_url}/rollouts/{rollout}/v1"
                    episode.state["result"] = await self._agent(url, episode)
                except Exception as error:
                    # Few agents survive a reply that is cut off or refused, and reaching a limit was the model's doing.
                    is_lost = episode.end_reason == "length" and is_outage(error)
                    if episode.end_reason == "completed" or is_lost:
                        played.reward_failed = self._reward is None and bool(played.replies)
                        raise
                    played.gave_up = True

    async def score(self, episode: Episode) -> Reward:
        reward: Reward = episode.state.get("result")
        return reward if self._reward is None else await score_alone(self._reward, episode, _answer(episode))

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        if self._reward is None or not self.scores_together:
            return await super().run_rollouts(episodes)
        faults = await asyncio.gather(*map(self.play, episodes), return_exceptions=True)
        return await score_together(self._reward, episodes, list(map(_answer, episodes)), faults)


def _answer(episode: Episode) -> str:
    return result if isinstance(result := episode.state.get("result"), str) else episode.answer


def function_agent(function: Callable[..., Any], concurrency: int) -> Agent:
    """With threads of its own: they wait for the model, which must not hold up scoring or each other."""
    threads = asyncio.Semaphore(concurrency)
    return lambda base_url, episode: call(function, base_url, episode.row, threads=threads)


def program_agent(name: str, arguments: Sequence[str]) -> Agent:

    async def play(base_url: str, episode: Episode) -> Any:
        with tempfile.TemporaryDirectory(prefix="ramet-agent-") as scratch:
            row_file, result_file = Path(scratch, "row.json"), Path(scratch, "result.json")
            row_file.write_bytes(dumps(episode.row))
            variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": "unused"}
            variables |= {"RAMET_ROW": str(row_file), "RAMET_RESULT": str(result_file)}
            output = Output(name)
            if code := await run(Command(arguments, variables), output.write):
                raise NotScored(f"the agent exited with code {code}. {output.tail()}")
            try:
                return json.loads(result_file.read_bytes()) if result_file.exists() else None
            except ValueError as error:
                raise NotScored(f"what the agent wrote to RAMET_RESULT is not JSON ({error})") from error

    return play
