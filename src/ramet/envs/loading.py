"""Builds the environment that a config section names."""

import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from ramet.envs.base import Environment
from ramet.envs.builtin.settings import BUILT_IN
from ramet.envs.functions import GroupRewardFunction, RewardFunction, Unscored
from ramet.envs.host.wire import Limit
from ramet.envs.references import Finder, blaming
from ramet.envs.runner import Runner
from ramet.envs.settings import EnvironmentSettings
from ramet.envs.user_code import UserCode
from ramet.errors import Runaway
from ramet.runtime.processes.pool import Died, TimedOut, WorkerPool


class EnvironmentLoader:
    """`stack` closes what was built."""

    def __init__(self, stack: AsyncExitStack, code: UserCode) -> None:
        self._stack = stack
        self._code = code

    def load(self, name: str, settings: EnvironmentSettings) -> Runner:
        (kind,) = settings.changed("reward", "group_reward", "type", "url") or ["agent"]
        key = f"env.{name}.{kind}"
        with blaming(key, str(getattr(settings, kind))):
            environment = self._build(name, key, settings)
            self._stack.push_async_callback(environment.close)
            _ = environment.toolbox  # Built now, so that a wrong tool is reported with the config's other problems.
        return environment

    def load_strategy(self, key: str, reference: str, arguments: dict[str, Any], timeout_s: float) -> Any:
        """A group judge of the user's own."""
        with blaming(key, reference):
            strategy = self._code.strategy(key, Limit(reference, timeout_s), arguments)
        if inspect.iscoroutinefunction(getattr(strategy, "close", None)):
            self._stack.push_async_callback(strategy.close)
        return strategy

    def _build(self, name: str, key: str, settings: EnvironmentSettings) -> Environment:
        if settings.type in BUILT_IN:
            reference, options = BUILT_IN[settings.type]
            built_in: Callable[..., Environment] = Finder().find(f"ramet.envs.builtin.{reference}")
            return built_in(options.model_validate(settings.args)) if options.model_fields else built_in()
        if settings.type:
            return self._code.environment(key, Limit(settings.type, settings.timeout_s), settings.args)
        reward = self.load_reward(key, settings)
        environment = _scored_by(reward, settings)
        if settings.tools:
            limit = Limit(" or ".join(settings.tools), settings.timeout_s)
            environment.toolbox = self._code.toolbox(f"env.{name}.tools", limit, settings.tools)
        return environment

    def load_reward(self, key: str, settings: EnvironmentSettings) -> Callable[..., Any] | None:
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
