"""Builds the environment that a config section names."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from ramet.envs.base import Environment
from ramet.envs.builtin.settings import BUILT_IN
from ramet.envs.class_runner import ClassRunner
from ramet.envs.functions import RewardFunction
from ramet.envs.host.wire import Limit
from ramet.envs.mcp.toolset import mcp_toolsets
from ramet.envs.runner import Runner
from ramet.envs.settings import EnvironmentSettings
from ramet.envs.user_code import Agent, UserCode
from ramet.envs.weighted import Term, WeightedRewards
from ramet.envs.workspace.toolset import CheckRunner, Workspaces
from ramet.errors import Runaway
from ramet.runtime.processes.pool import Died, TimedOut, WorkerPool
from ramet.runtime.references import Finder, blaming


class EnvironmentLoader:
    """`stack` closes what was built."""

    def __init__(self, stack: AsyncExitStack, code: UserCode) -> None:
        self._stack = stack
        self._code = code
        self._trl_turn = asyncio.Lock()

    def load(self, name: str, settings: EnvironmentSettings) -> Runner:
        workspaces = self.load_workspaces(name, settings)
        runner = self._runner(name, settings, workspaces)
        servers = mcp_toolsets(name, settings.mcp_servers, settings.timeout_s)
        for server in servers:
            self._stack.push_async_callback(server.close)
        runner.toolsets = [*servers, *filter(None, [workspaces])]
        return runner

    def load_workspaces(self, name: str, settings: EnvironmentSettings) -> Workspaces | None:
        if settings.workspace is None:
            return None
        workspaces = Workspaces(name, settings.workspace)
        self._stack.push_async_callback(workspaces.close)
        return workspaces

    def _runner(self, name: str, settings: EnvironmentSettings, workspaces: Workspaces | None) -> Runner:
        if settings.is_weighted:
            return self._with_tools(self._weighted(name, settings), name, settings)
        if workspaces and settings.has_check:
            return self._with_tools(CheckRunner(workspaces), name, settings)
        (kind,) = settings.changed("reward", "group_reward", "type", "url") or ["agent"]
        key = f"env.{name}.{kind}"
        with blaming(key, str(getattr(settings, kind))):
            runner = self._build(name, key, settings)
        self._stack.push_async_callback(runner.close)
        return runner

    def load_strategy(self, key: str, reference: str, arguments: dict[str, Any], timeout_s: float) -> Any:
        """Load the user's own group judge."""
        with blaming(key, reference):
            strategy = self._code.strategy(key, Limit(reference, timeout_s), arguments)
        if inspect.iscoroutinefunction(getattr(strategy, "close", None)):
            self._stack.push_async_callback(strategy.close)
        return strategy

    def load_agent(self, key: str, reference: str, timeout_s: float, concurrency: int) -> Agent:
        with blaming(key, reference):
            return self._code.agent(key, Limit(reference, timeout_s), concurrency)

    def load_function(self, key: str, reference: str, parameters: str, timeout_s: float) -> Callable[..., Any]:
        with blaming(key, reference):
            return self._code.function(key, Limit(reference, timeout_s), parameters)

    def _build(self, name: str, key: str, settings: EnvironmentSettings) -> Runner:
        if settings.type in BUILT_IN:
            reference, options = BUILT_IN[settings.type]
            built_in = Finder().find(f"ramet.envs.builtin.{reference}")
            if issubclass(built_in, Environment):
                return ClassRunner(built_in())
            grader: Runner = built_in(options.model_validate(settings.args))
            return grader
        if settings.type:
            return self._code.environment(key, Limit(settings.type, settings.timeout_s), settings.args)
        runner = RewardFunction(self.load_reward(name, settings), together=bool(settings.group_reward))
        runner.has_grader_timeout = settings.grader_timeout_s is not None
        return self._with_tools(runner, name, settings)

    def _weighted(self, name: str, settings: EnvironmentSettings) -> Runner:
        terms, key = [], f"env.{name}.reward_funcs"
        weights = settings.reward_weights or [1.0] * len(settings.reward_funcs)
        for reference, weight in zip(settings.reward_funcs, weights, strict=True):
            with blaming(key, reference):
                score, function = self._code.trl_function(key, _limit(reference, settings, together=True))
            terms.append(Term(function, score, weight))
        return WeightedRewards(terms, settings.reward_model, self._trl_turn)

    def _with_tools(self, runner: Runner, name: str, settings: EnvironmentSettings) -> Runner:
        if settings.tools:
            limit = Limit(" or ".join(settings.tools), settings.timeout_s)
            runner.toolbox = self._code.toolbox(f"env.{name}.tools", limit, settings.tools)
        return runner

    def load_reward(self, name: str, settings: EnvironmentSettings) -> Callable[..., Any] | None:
        reference = settings.reward or settings.group_reward
        if not reference:
            return None
        limit = _limit(reference, settings, together=bool(settings.group_reward))
        key = f"env.{name}.group_reward" if settings.group_reward else f"env.{name}.reward"
        with blaming(key, reference):
            function = self._code.reward(key, limit, settings.args, together=bool(settings.group_reward))
        if settings.grader_timeout_s is None:
            return function
        workers = WorkerPool(reference, settings.grader_timeout_s)
        self._stack.push_async_callback(workers.close)
        return partial(_score_in, workers, settings.args)


def _limit(reference: str, settings: EnvironmentSettings, *, together: bool) -> Limit:
    if settings.group_timeout_s and (together or settings.group_timeout_s < settings.timeout_s):
        return Limit(reference, settings.group_timeout_s, "group_timeout_s")
    return Limit(reference, settings.timeout_s)


async def _score_in(workers: WorkerPool, arguments: dict[str, Any], answer: Any, row: Any) -> Any:
    """A worker runs one call at a time, so that call is to blame if the worker dies or times out."""
    try:
        return await workers(answer, row, **arguments)
    except (TimedOut, Died) as error:
        raise Runaway(str(error)) from error
