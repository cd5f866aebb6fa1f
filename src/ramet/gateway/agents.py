"""Environments whose episodes an agent plays, through an OpenAI-style base URL for each episode."""

import asyncio
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ramet.envs.functions import RewardFunction
from ramet.envs.runner import ManagedEpisode
from ramet.envs.user_code import Agent
from ramet.errors import ConfigError, NotScored, is_outage
from ramet.gateway.services import Services
from ramet.runtime.encoding import dumps
from ramet.runtime.processes.child import Command, Output, run


class AgentRunner(RewardFunction):
    """An agent's result is the answer if it is text, and the reward if there is no reward function."""

    def __init__(self, agent: Agent, concurrency: int, reward: Callable[..., Any] | None, *, together: bool) -> None:
        super().__init__(reward, together=together)
        self.gives_reward = True
        self._agent = agent
        self._slots = asyncio.Semaphore(concurrency)

    async def connect(self, services: Services) -> None:
        self._services = services

    async def rollout(self, episode: ManagedEpisode) -> None:
        async with episode.queued(self._slots):
            with self._services.gateway.admitting(episode) as rollout:
                try:
                    url = f"{self._services.gateway_url}/rollouts/{rollout}/v1"
                    episode.state["result"] = await self._agent(url, episode)
                except Exception as error:
                    # Few agents survive a reply that is cut off or refused, and reaching a limit was the model's doing.
                    is_lost = episode.end_reason == "length" and is_outage(error)
                    if episode.end_reason == "completed" or is_lost:
                        episode.reward_failed = self._function is None and bool(episode.replies)
                        raise
                    episode.gave_up = True

    def answer_of(self, episode: ManagedEpisode) -> str:
        result = episode.state.get("result")
        return result if isinstance(result, str) else episode.answer

    async def score(self, episode: ManagedEpisode) -> Any:
        return episode.state.get("result") if self._function is None else await super().score(episode)


def program_agent(name: str, command: Sequence[str]) -> Agent:
    program = sys.executable if command[0] == "python" else shutil.which(command[0])
    if program is None:
        raise ConfigError.at(f"env.{name}.agent", f"{command[0]} is not a program that can be run")
    arguments = [program, *command[1:]]

    async def play(base_url: str, episode: ManagedEpisode) -> Any:
        with tempfile.TemporaryDirectory(prefix="ramet-agent-") as scratch:
            row_file = Path(scratch, "row.json")
            result_file = Path(scratch, "result.json")
            row_file.write_bytes(dumps(episode.row))
            variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": "unused"}
            variables |= {"RAMET_ROW": str(row_file), "RAMET_RESULT": str(result_file)}
            output = Output(name)
            code = await run(Command(arguments, variables), output.write)
            if code:
                raise NotScored(f"the agent exited with code {code}. {output.tail()}")
            try:
                return json.loads(result_file.read_bytes()) if result_file.exists() else None
            except ValueError as error:
                raise NotScored(f"what the agent wrote to RAMET_RESULT is not JSON ({error})") from error

    return play
