"""Environments whose episodes an agent plays, through an OpenAI-style base URL for each episode."""

import asyncio
import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ramet.envs.functions import RewardFunction
from ramet.envs.runner import ManagedEpisode
from ramet.envs.user_code import Agent
from ramet.envs.workspace.agent import SandboxedAgent
from ramet.envs.workspace.files import find_program
from ramet.envs.workspace.toolset import Workspaces
from ramet.errors import Missed, NotScored, Overdue, Runaway, is_outage
from ramet.gateway.frameworks import client_variables, is_turn_limit
from ramet.gateway.misses import last_miss
from ramet.gateway.services import Services
from ramet.redaction import masked_error
from ramet.runtime.encoding import dumps
from ramet.runtime.processes.child import Command, Output, run

logger = logging.getLogger(__name__)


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
                    if not _has_given_up(episode, error):
                        episode.reward_failed = self._function is None and bool(episode.replies)
                        raise
                    episode.gave_up = True

    def answer_of(self, episode: ManagedEpisode) -> str:
        result = episode.state.get("result")
        return result if isinstance(result, str) else episode.answer

    async def score(self, episode: ManagedEpisode) -> Any:
        return episode.state.get("result") if self._function is None else await super().score(episode)


class WorkspaceAgentRunner(AgentRunner):
    """Its agent plays in a workspace."""

    needs_release = True

    def __init__(
        self, agent: Agent, concurrency: int, reward: Callable[..., Any] | None, *, together: bool, within: Workspaces
    ) -> None:
        super().__init__(agent, concurrency, reward, together=together)
        self._workspaces = within

    async def release(self, episode: ManagedEpisode) -> None:
        await self._workspaces.release(episode)


class CheckedAgentRunner(WorkspaceAgentRunner):
    """The check scores the folder even if the agent fails or hangs, or the model could escape a low reward that way."""

    scores_again = False
    _has_warned = False

    async def play(self, episode: ManagedEpisode) -> None:
        try:
            await super().play(episode)
        except NotScored as error:
            if not episode.replies or (is_outage(error) and not isinstance(error, Overdue)):
                raise
            episode.state["failure"] = masked_error(str(error))
            episode.played = True

    async def score(self, episode: ManagedEpisode) -> Any:
        failure = episode.state.get("failure")
        if failure and not self._has_warned:
            self._has_warned = True
            logger.warning("The check scores the folders of agents that fail (agent_failures). The first: %s", failure)
        score = await self._workspaces.score(episode, self.answer_of(episode))
        details = {**score.details, "agent_error": failure} if failure else score.details
        return replace(score, metrics={**score.metrics, "agent_failures": bool(failure)}, details=details)


def program_agent(name: str, command: Sequence[str]) -> Agent:
    arguments = _located(name, command)

    async def play(base_url: str, episode: ManagedEpisode) -> Any:
        with tempfile.TemporaryDirectory(prefix="ramet-agent-") as scratch:
            row_file = Path(scratch, "row.json")
            result_file = Path(scratch, "result.json")
            row_file.write_bytes(dumps(episode.row))
            variables = client_variables(base_url)
            variables |= {"RAMET_ROW": str(row_file), "RAMET_RESULT": str(result_file)}
            output = Output(name)
            code = await run(Command(arguments, variables), output.write)
            if code:
                raise NotScored(f"the agent exited with code {code}. {output.tail()}")
            return _parsed(result_file.read_bytes()) if result_file.exists() else None

    return play


def sandboxed_agent(name: str, command: Sequence[str], workspaces: Workspaces) -> Agent:
    agent = SandboxedAgent(workspaces, _located(name, command), client_variables)

    async def play(base_url: str, episode: ManagedEpisode) -> Any:
        outcome, result = await agent.run(base_url, episode)
        output = Output(name)
        output.write(outcome.output.splitlines())
        if outcome.status:
            raise NotScored(f"the agent {outcome.ending}. {output.tail()}")
        return _parsed(result) if result else None

    return play


def _has_given_up(episode: ManagedEpisode, error: Exception) -> bool:
    """Few agents survive a limit, and reaching one is the model's doing. Raises `Missed` if a reply broke the agent."""
    if episode.end_reason != "completed":
        return not (episode.end_reason == "length" and is_outage(error))
    if is_outage(error) or isinstance(error, Runaway):
        return False
    miss = last_miss(episode.replies)
    if miss:
        raise Missed(miss) from error
    if episode.replies and is_turn_limit(error):
        episode.end_reason = "max_turns"
        return True
    return False


def _located(name: str, command: Sequence[str]) -> list[str]:
    return [str(find_program(f"env.{name}.agent", command[0])), *command[1:]]


def _parsed(result: str | bytes) -> Any:
    try:
        return json.loads(result)
    except (ValueError, RecursionError) as error:
        raise NotScored(f"what the agent wrote to RAMET_RESULT is not JSON ({error})") from error
