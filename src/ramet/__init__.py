"""Ramet trains language models by reinforcement learning, computing each shared token once.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ramet.errors import ConfigError, RametError, RunError, ShardConfigError, ShardSetupError
from ramet.records import RunResult, Score

if TYPE_CHECKING:
    from ramet.commands.api import evaluate, export, rescore, train
    from ramet.envs.base import Environment, Episode, tool
    from ramet.judges.base import ComparisonStrategy, Response
    from ramet.learner.loss import LossInputs
    from ramet.rewards.group import Group

__all__ = [
    "ComparisonStrategy",
    "ConfigError",
    "Environment",
    "Episode",
    "Group",
    "LossInputs",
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

_HOMES = {
    **dict.fromkeys(("evaluate", "export", "rescore", "train"), "ramet.commands.api"),
    **dict.fromkeys(("Environment", "Episode", "tool"), "ramet.envs.base"),
    **dict.fromkeys(("ComparisonStrategy", "Response"), "ramet.judges.base"),
    "Group": "ramet.rewards.group",
    "LossInputs": "ramet.learner.loss",
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `ramet --help` and an environment's `import ramet` stay light.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'ramet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
