"""Ramet trains language models by reinforcement learning, computing each shared token once.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ramet.envs.base import Environment, Episode, tool
from ramet.errors import ConfigError, RametError, RunError, ShardConfigError, ShardSetupError
from ramet.judges.base import ComparisonStrategy, Response
from ramet.records import RunResult, Score

if TYPE_CHECKING:
    from ramet.cli.api import evaluate, export, rescore, train

__all__ = [
    "ComparisonStrategy",
    "ConfigError",
    "Environment",
    "Episode",
    "RametError",
    "Response",
    "RunError",
    "RunResult",
    "Score",
    "ShardConfigError",
    "ShardSetupError",
    "evaluate",
    "export",
    "rescore",
    "tool",
    "train",
]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that an environment's `import ramet` stays light.
    if name in __all__:
        return getattr(import_module("ramet.cli.api"), name)
    raise AttributeError(f"module 'ramet' has no attribute {name!r}")
