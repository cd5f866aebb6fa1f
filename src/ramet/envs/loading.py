"""Builds the environment that a config section names."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ramet.envs.base import Environment
from ramet.envs.functions import GroupRewardFunction, RewardFunction
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, describe


class EnvironmentLoader:
    """Runs each file once, however many environments it defines. Another loader reads it afresh."""

    def __init__(self) -> None:
        self._files: dict[str, ModuleType] = {}

    def load(self, name: str, settings: EnvironmentSettings) -> Environment:
        (kind,) = settings.changed("reward", "group_reward", "type")
        reference = getattr(settings, kind)
        try:
            target = self._find(reference)
            if kind == "type":
                return _instance(target, settings.args)
            function = _bound(target, "(answer, row)" if kind == "reward" else "(answers, row)", settings.args)
            return RewardFunction(function) if kind == "reward" else GroupRewardFunction(function)
        except ConfigError as error:
            raise ConfigError(f"env.{name}.{kind}: {reference} {error}") from error
        except (Exception, SystemExit) as error:
            source = reference.rpartition(":")[0]
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
            place = f" on line {lines[-1]}" if lines else ""
            raise ConfigError(f"env.{name}.{kind}: loading {reference} failed{place}: {describe(error)}") from error

    def _find(self, reference: str) -> Any:
        source, _, name = reference.rpartition(":")
        if source.endswith(".py") and source not in self._files:
            self._files[source] = _run_file(Path(source))
        module = self._files.get(source) or importlib.import_module(source)
        if not hasattr(module, name):
            nearest = get_close_matches(name, [key for key in vars(module) if not key.startswith("_")], 1, 0)
            raise ConfigError("does not exist" + "".join(f"; the nearest name is {key}" for key in nearest))
        return getattr(module, name)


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
    for method in ("rollout", "run_rollouts", "close"):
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
