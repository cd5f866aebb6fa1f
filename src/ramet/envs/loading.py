"""Builds the environment that a config section names."""

import inspect
import shutil
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from ramet.envs.base import Environment
from ramet.envs.builtin.settings import BUILT_IN
from ramet.envs.functions import GroupRewardFunction, RewardFunction, Unscored
from ramet.envs.host.wire import Limit
from ramet.envs.references import Finder, blaming
from ramet.envs.settings import EnvironmentSettings
from ramet.envs.user_code import UserCode
from ramet.errors import ConfigError, Runaway
from ramet.gateway.agents import Agent, AgentEnvironment, program_agent
from ramet.gateway.remote import RemoteEnvironment
from ramet.gateway.services import DEFAULT_CONCURRENCY
from ramet.integrations.gym.resources import AttachedResources
from ramet.runtime.http.client import within_file_limit
from ramet.runtime.processes.pool import Died, TimedOut, WorkerPool

_PROGRAMS_AT_ONCE = 16


class EnvironmentLoader:
    """`stack` closes what was built."""

    def __init__(self, stack: AsyncExitStack, code: UserCode) -> None:
        self._stack = stack
        self._code = code

    def load(self, name: str, settings: EnvironmentSettings) -> Environment:
        (kind,) = settings.changed("reward", "group_reward", "type", "url") or ["agent"]
        key = f"env.{name}.{kind}"
        with blaming(key, str(getattr(settings, kind))):
            environment = self._build(name, key, settings)
            self._stack.push_async_callback(environment.close)
            _ = environment._toolbox  # Built now, so that a wrong tool is reported with the config's other problems.
        return environment

    def load_strategy(self, key: str, reference: str, arguments: dict[str, Any], timeout_s: float) -> Any:
        """A group judge of the user's own."""
        with blaming(key, reference):
            strategy = self._code.strategy(key, Limit(reference, timeout_s), arguments)
        if inspect.iscoroutinefunction(getattr(strategy, "close", None)):
            self._stack.push_async_callback(strategy.close)
        return strategy

    def _build(self, name: str, key: str, settings: EnvironmentSettings) -> Environment:
        if settings.server:
            return RemoteEnvironment(name, settings)
        if settings.url:
            return AttachedResources(name, settings)
        if settings.type in BUILT_IN:
            reference, options = BUILT_IN[settings.type]
            built_in: Callable[..., Environment] = Finder().find(f"ramet.envs.builtin.{reference}")
            return built_in(options.model_validate(settings.args)) if options.model_fields else built_in()
        if settings.type:
            return self._code.environment(key, Limit(settings.type, settings.timeout_s), settings.args)
        reward = self._reward(key, settings)
        if settings.agent:
            default = DEFAULT_CONCURRENCY if isinstance(settings.agent, str) else _PROGRAMS_AT_ONCE
            concurrency = within_file_limit(settings.max_concurrency or default, files_each=4)
            agent = self._agent(name, settings.agent, concurrency, settings.timeout_s)
            return AgentEnvironment(agent, concurrency, reward, together=bool(settings.group_reward))
        environment = _scored_by(reward, settings)
        if settings.tools:
            limit = Limit(" or ".join(settings.tools), settings.timeout_s)
            environment._toolbox = self._code.toolbox(f"env.{name}.tools", limit, settings.tools)
        return environment

    def _reward(self, key: str, settings: EnvironmentSettings) -> Callable[..., Any] | None:
        reference = settings.reward or settings.group_reward
        if not reference:
            return None
        limit = Limit(reference, settings.timeout_s)
        if settings.group_timeout_s and (settings.group_reward or settings.group_timeout_s < settings.timeout_s):
            limit = Limit(reference, settings.group_timeout_s, "group_timeout_s")
        function = self._code.reward(key, limit, settings.args, together=bool(settings.group_reward))
        if settings.grader_timeout_s is None:
            return function
        workers = WorkerPool(reference, settings.grader_timeout_s)
        self._stack.push_async_callback(workers.close)
        return partial(_score_in, workers, settings.args)

    def _agent(self, name: str, agent: str | list[str], concurrency: int, timeout_s: float) -> Agent:
        key = f"env.{name}.agent"
        with blaming(key, agent if isinstance(agent, str) else agent[0]):
            if isinstance(agent, str):
                return self._code.agent(key, Limit(agent, timeout_s), concurrency)
            program = sys.executable if agent[0] == "python" else shutil.which(agent[0])
            if program is None:
                raise ConfigError("is not a program that can be run")
            return program_agent(name, [program, *agent[1:]])


async def _score_in(workers: WorkerPool, arguments: dict[str, Any], answer: Any, row: Any) -> Any:
    """A worker runs one call at a time, so that call is to blame for its end."""
    try:
        return await workers(answer, row, **arguments)
    except (TimedOut, Died) as error:
        raise Runaway(str(error)) from error


def _scored_by(reward: Callable[..., Any] | None, settings: EnvironmentSettings) -> Environment:
    if reward is None:
        return Unscored()
    if settings.group_reward:
        return GroupRewardFunction(reward)
    return RewardFunction(reward, killable=settings.grader_timeout_s is not None)
