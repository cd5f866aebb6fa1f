"""Builds a user's tools and `Environment` subclasses, in whichever process holds them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ramet.envs.base import Environment
from ramet.envs.references import Finder, blaming
from ramet.envs.tools import Toolbox
from ramet.errors import ConfigError

ASYNC_METHODS = ("start", "rollout", "respond", "release", "run_rollouts", "close")


def toolbox_of(finder: Finder, key: str, references: Sequence[str]) -> Toolbox:
    functions: list[Callable[..., Any]] = []
    for reference in references:
        with blaming(key, reference):
            functions.append(finder.find(reference))
    return Toolbox(functions)


def instance_of(target: Any, arguments: dict[str, Any]) -> Environment:
    if not (isinstance(target, type) and issubclass(target, Environment)):
        raise ConfigError("is not a subclass of ramet.Environment")
    if target.score is Environment.score and target.run_rollouts is Environment.run_rollouts:
        raise ConfigError("defines neither score nor run_rollouts")
    for method in ASYNC_METHODS:
        if not inspect.iscoroutinefunction(getattr(target, method)):
            raise ConfigError(f"should define {method} with `async def`")
    return target(**arguments)
