"""Loads a run's user code, into the code host or into the run's own process. It is all in one, and shares its modules.

In each method, `key` is the setting that names the code, and `limit.name` is the reference to it.
"""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeAlias

from ramet.envs.base import Environment
from ramet.envs.calling import call
from ramet.envs.class_runner import ClassRunner
from ramet.envs.host import classes, functions
from ramet.envs.host.calls import CodeHost
from ramet.envs.host.proxies import HostedObject, HostedRunner, HostedStrategy, HostedToolbox
from ramet.envs.host.wire import Limit
from ramet.envs.runner import ManagedEpisode, Runner
from ramet.envs.tools import Toolbox
from ramet.envs.trl import TrlFunction, adapted, refuse_trl_style, with_signals
from ramet.errors import ConfigError
from ramet.runtime.objects import held
from ramet.runtime.references import BUILT_ALREADY, Finder

logger = logging.getLogger(__name__)

Agent: TypeAlias = Callable[[str, ManagedEpisode], Awaitable[Any]]

_AGENT_PARAMETERS = "(base_url, row)"
_REWARD_PARAMETERS = {False: "(answer, row)", True: "(answers, row)"}


class LocalCode:
    def __init__(self) -> None:
        self._finder = Finder()

    def reward(self, key: str, limit: Limit, arguments: dict[str, Any], *, together: bool) -> Callable[..., Any]:
        refuse_trl_style(self._finder.find(limit.name))
        return self._finder.function(limit.name, _REWARD_PARAMETERS[together], arguments)

    def trl_function(self, key: str, limit: Limit) -> tuple[Callable[..., Any], TrlFunction]:
        score, function = adapted(self._finder.find(limit.name))
        return with_signals(score), function

    def agent(self, key: str, limit: Limit, concurrency: int) -> Agent:
        return function_agent(self._finder.function(limit.name, _AGENT_PARAMETERS, {}), concurrency)

    def function(self, key: str, limit: Limit, parameters: str) -> Callable[..., Any]:
        return self._finder.function(limit.name, parameters, {})

    def toolbox(self, key: str, limit: Limit, references: Sequence[str]) -> Toolbox:
        return Toolbox(self._finder.find_all(key, references))

    def environment(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Runner:
        found = self._finder.find(limit.name)
        if not isinstance(found, Environment):
            return ClassRunner.of_class(found, arguments)
        if arguments:
            raise ConfigError(BUILT_ALREADY)
        return ClassRunner(found)

    def strategy(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Any:
        return self._finder.strategy(limit.name, arguments)


class HostedCode:
    def __init__(self, host: CodeHost) -> None:
        self._load = partial(HostedObject, host)

    def reward(self, key: str, limit: Limit, arguments: dict[str, Any], *, together: bool) -> Callable[..., Any]:
        hosted = self._load(key, limit, functions.build_function, limit.name, _REWARD_PARAMETERS[together], arguments)
        return hosted.score_answers

    def trl_function(self, key: str, limit: Limit) -> tuple[Callable[..., Any], TrlFunction]:
        hosted = self._load(key, limit, functions.build_trl_function, limit.name)
        return hosted.score_answers, hosted.description

    def agent(self, key: str, limit: Limit, concurrency: int) -> Agent:
        return self._load(key, limit, functions.build_function, limit.name, _AGENT_PARAMETERS, {}).run_agent

    def function(self, key: str, limit: Limit, parameters: str) -> Callable[..., Any]:
        hosted = self._load(key, limit, functions.build_function, limit.name, parameters, {})
        return partial(hosted.call, functions.call_method, "__call__")

    def toolbox(self, key: str, limit: Limit, references: Sequence[str]) -> Toolbox:
        hosted = self._load(key, limit, classes.build_toolbox, key, references)
        return HostedToolbox(hosted, hosted.description)

    def environment(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Runner:
        return HostedRunner(self._load(key, limit, classes.build_environment, limit.name, arguments))

    def strategy(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Any:
        return HostedStrategy(self._load(key, limit, functions.build_strategy, limit.name, arguments))


UserCode: TypeAlias = LocalCode | HostedCode


def open_user_code(references: Iterable[str], stack: AsyncExitStack) -> UserCode:
    """The calling program's objects, and the modules that it has imported, hold state that no other process sees."""
    for reference in references:
        if held(reference):
            return LocalCode()
        module = reference.rpartition(":")[0]
        if module in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
            logger.info("The environments' code runs in this process, which has imported %s already.", module)
            return LocalCode()
    host = CodeHost()
    stack.push_async_callback(host.close)
    return HostedCode(host)


def function_agent(function: Callable[..., Any], concurrency: int) -> Agent:
    """Agents get their own threads. They wait for the model, and that must not hold up scoring or each other."""
    threads = asyncio.Semaphore(concurrency)
    return lambda base_url, episode: call(function, base_url, episode.row, threads=threads)
