"""Builds the environment that a config section names."""

import importlib.util
import inspect
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ramet.envs.agents import Agent, AgentEnvironment, function_agent, program_agent
from ramet.envs.base import Environment
from ramet.envs.builtin.settings import BUILT_IN
from ramet.envs.functions import GroupRewardFunction, RewardFunction, Unscored
from ramet.envs.gym.resources import AttachedResources
from ramet.envs.remote import RemoteEnvironment
from ramet.envs.services import DEFAULT_CONCURRENCY
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, describe
from ramet.fleet.workers import Workers
from ramet.web.client import within_file_limit

_PROGRAMS_AT_ONCE = 16
_ASYNC_METHODS = ("start", "rollout", "respond", "release", "run_rollouts", "close")


class EnvironmentLoader:
    """Runs each file once, however many environments it defines. `stack` closes what was built."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._files: dict[str, ModuleType] = {}

    def load(self, name: str, settings: EnvironmentSettings) -> Environment:
        (kind,) = settings.changed("reward", "group_reward", "type", "url") or ["agent"]
        with blaming(f"env.{name}.{kind}", str(getattr(settings, kind))):
            environment = self._build(name, settings)
            self._stack.push_async_callback(environment.close)
            _ = environment._toolbox  # Built now, so that a wrong tool is reported with the config's other problems.
        return environment

    def _build(self, name: str, settings: EnvironmentSettings) -> Environment:
        if settings.server:
            return RemoteEnvironment(name, settings)
        if settings.url:
            return AttachedResources(name, settings)
        if settings.type in BUILT_IN:
            reference, options = BUILT_IN[settings.type]
            built_in: Callable[..., Environment] = self.find(f"ramet.envs.builtin.{reference}")
            return built_in(options.model_validate(settings.args)) if options.model_fields else built_in()
        if settings.type:
            return _instance(self.find(settings.type), settings.args)
        reward = self._reward(settings)
        if settings.agent:
            default = DEFAULT_CONCURRENCY if isinstance(settings.agent, str) else _PROGRAMS_AT_ONCE
            concurrency = within_file_limit(settings.max_concurrency or default, files_each=4)
            agent = self._agent(name, settings.agent, concurrency)
            return AgentEnvironment(agent, concurrency, reward, together=bool(settings.group_reward))
        tools = [self._found(f"env.{name}.tools", reference) for reference in settings.tools]
        if reward is None:
            return Unscored(tools)
        if settings.group_reward:
            return GroupRewardFunction(reward, tools)
        return RewardFunction(reward, tools, killable=settings.grader_timeout_s is not None)

    def _reward(self, settings: EnvironmentSettings) -> Callable[..., Any] | None:
        if not (reference := settings.reward or settings.group_reward):
            return None
        function = _bound(self.find(reference), "(answer, row)" if settings.reward else "(answers, row)", settings.args)
        if settings.grader_timeout_s is None:
            return function
        workers = Workers(reference, settings.grader_timeout_s)
        self._stack.push_async_callback(workers.close)
        return partial(workers.__call__, **settings.args)

    def _agent(self, name: str, agent: str | list[str], concurrency: int) -> Agent:
        with blaming(f"env.{name}.agent", agent if isinstance(agent, str) else agent[0]):
            if isinstance(agent, str):
                return function_agent(_bound(self.find(agent), "(base_url, row)", {}), concurrency)
            program = sys.executable if agent[0] == "python" else shutil.which(agent[0])
            if program is None:
                raise ConfigError("is not a program that can be run")
            return program_agent(name, [program, *agent[1:]])

    def _found(self, key: str, reference: str) -> Any:
        with blaming(key, reference):
            return self.find(reference)

    def find(self, reference: str) -> Any:
        source, _, name = reference.rpartition(":")
        if source.endswith(".py") and source not in self._files:
            self._files[source] = _run_file(Path(source))
        module = self._files.get(source) or importlib.import_module(source)
        if not hasattr(module, name):
            nearest = get_close_matches(name, [key for key in vars(module) if not key.startswith("_")], 1, 0)
            raise ConfigError("does not exist" + "".join(f"; the nearest name is {key}" for key in nearest))
        return getattr(module, name)


@contextmanager
def blaming(key: str, reference: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if str(error).startswith(("env.", "judges.")):
            raise
        raise ConfigError(f"{key}: {reference} {error}") from error
    except (Exception, SystemExit) as error:
        source = reference.rpartition(":")[0]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        place = f" on line {lines[-1]}" if lines else ""
        raise ConfigError(f"{key}: loading {reference} failed{place}: {describe(error)}") from error


def _run_file(path: Path) -> ModuleType:
    # Like a script, the file can import its neighbours. Unlike one, it cannot shadow an installed package.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    # Its own name, if that leads to it, lets the file's functions be pickled for a process pool.
    name = path.stem if found and found.origin == str(path) else f"_ramet_{abs(hash(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _instance(target: Any, arguments: dict[str, Any]) -> Environment:
    if not (isinstance(target, type) and issubclass(target, Environment)):
        raise ConfigError("is not a subclass of ramet.Environment")
    if target.score is Environment.score and target.run_rollouts is Environment.run_rollouts:
        raise ConfigError("defines neither score nor run_rollouts")
    for method in _ASYNC_METHODS:
        if not inspect.iscoroutinefunction(getattr(target, method)):
            raise ConfigError(f"should define {method} with `async def`")
    return target(**arguments)


def _bound(target: Any, expected: str, arguments: dict[str, Any]) -> Callable[..., Any]:
    try:
        inspect.signature(target).bind(None, None, **arguments)
    except TypeError as error:
        given = f" and the args {list(arguments)}" if arguments else ""
        raise ConfigError(f"cannot be called with {expected}{given}: {error}") from error
    return partial(target, **arguments)
