"""A run's user code, in the code host or in the run's own process. All of it is in one, where it shares its modules."""

import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Protocol

from ramet.envs.base import Environment, Episode
from ramet.envs.building import instance_of, toolbox_of
from ramet.envs.host import classes, functions
from ramet.envs.host.calls import CodeHost
from ramet.envs.host.proxies import HostedEnvironment, HostedObject, HostedStrategy, HostedToolbox
from ramet.envs.host.wire import Limit
from ramet.envs.references import Finder
from ramet.envs.tools import Toolbox
from ramet.gateway.agents import Agent, function_agent

logger = logging.getLogger(__name__)

_AGENT_PARAMETERS = "(base_url, row)"


class UserCode(Protocol):
    """`key` is the setting that names the code, and `limit.name` the reference."""

    def reward(self, key: str, limit: Limit, arguments: dict[str, Any], *, together: bool) -> Callable[..., Any]: ...

    def agent(self, key: str, limit: Limit, concurrency: int) -> Agent: ...

    def toolbox(self, key: str, limit: Limit, references: Sequence[str]) -> Toolbox: ...

    def environment(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Environment: ...

    def strategy(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Any: ...


def open_user_code(references: Iterable[str], stack: AsyncExitStack) -> UserCode:
    """A module that the calling program has imported holds that program's state, which no other process would see."""
    for reference in references:
        module = reference.rpartition(":")[0]
        if module in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
            logger.info("The environments' code runs in this process, which has imported %s already.", module)
            return LocalCode()
    host = CodeHost()
    stack.push_async_callback(host.close)
    return HostedCode(host)


class LocalCode:
    def __init__(self) -> None:
        self._finder = Finder()

    def reward(self, key: str, limit: Limit, arguments: dict[str, Any], *, together: bool) -> Callable[..., Any]:
        return self._finder.function(limit.name, _reward_parameters(together), arguments)

    def agent(self, key: str, limit: Limit, concurrency: int) -> Agent:
        return function_agent(self._finder.function(limit.name, _AGENT_PARAMETERS, {}), concurrency)

    def toolbox(self, key: str, limit: Limit, references: Sequence[str]) -> Toolbox:
        return toolbox_of(self._finder, key, references)

    def environment(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Environment:
        return instance_of(self._finder.find(limit.name), arguments)

    def strategy(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Any:
        return self._finder.strategy(limit.name, arguments)


class HostedCode:
    def __init__(self, host: CodeHost) -> None:
        self._host = host

    def reward(self, key: str, limit: Limit, arguments: dict[str, Any], *, together: bool) -> Callable[..., Any]:
        parameters = _reward_parameters(together)
        handle, _ = self._host.load(key, limit.name, functions.build_function, limit.name, parameters, arguments)
        operation = functions.score_answers if together else functions.score_answer
        return partial(self._host.score, limit, operation, handle, limit)

    def agent(self, key: str, limit: Limit, concurrency: int) -> Agent:
        handle, _ = self._host.load(key, limit.name, functions.build_function, limit.name, _AGENT_PARAMETERS, {})

        async def play(base_url: str, episode: Episode) -> Any:
            self._host.admit(episode)
            session = self._host.session(episode)
            arguments = handle, session.key, base_url, episode.row
            result, error, session.row = await self._host.call(limit, functions.run_agent, *arguments)
            if error is not None:
                raise error
            return result

        return play

    def toolbox(self, key: str, limit: Limit, references: Sequence[str]) -> Toolbox:
        handle, schemas = self._host.load(key, limit.name, classes.build_toolbox, key, references)
        return HostedToolbox(HostedObject(self._host, handle, limit), schemas)

    def environment(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Environment:
        handle, (schemas, overridden) = self._host.load(
            key, limit.name, classes.build_environment, limit.name, arguments
        )
        return HostedEnvironment(HostedObject(self._host, handle, limit), schemas, overridden)

    def strategy(self, key: str, limit: Limit, arguments: dict[str, Any]) -> Any:
        handle, closes = self._host.load(key, limit.name, functions.build_strategy, limit.name, arguments)
        return HostedStrategy(HostedObject(self._host, handle, limit), closes)


def _reward_parameters(together: bool) -> str:
    return "(answers, row)" if together else "(answer, row)"
