"""From a file, a packaged recipe or a mapping to a checked config."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from ramet.config.layers import merged
from ramet.config.schema import Config, Mode
from ramet.config.validate import validate
from ramet.errors import ConfigError
from ramet.settings import MASK, flattened

ConfigSource: TypeAlias = str | PathLike[str] | Mapping[str, Any]

RECIPES = Path(__file__).parent.parent / "recipes"


def read_config(source: ConfigSource, overrides: Iterable[str], mode: Mode) -> tuple[Config | None, list[str]]:
    """All the problems, and as much of the config as is sound, so that the caller can look for more."""
    values, problems = merged(source if isinstance(source, Mapping) else _config_file(source), overrides)
    for key, value in flattened(values):
        if isinstance(value, str) and MASK in value:
            problems.append(f"{key}: this secret was masked when the config was saved; give it again")
    config, found = validate(values, mode)
    # A key that could not be resolved has been left out, and is not missing on top of that.
    reported = {problem.partition(": ")[0] for problem in problems}
    return config, problems + [problem for problem in found if problem.partition(": ")[0] not in reported]


def name_of(source: ConfigSource) -> str:
    return "run" if isinstance(source, Mapping) else Path(source).stem


def _config_file(source: str | PathLike[str]) -> Path:
    path = Path(source).expanduser()
    recipes = {file.parent.name: file for file in sorted(RECIPES.glob("*/config.yaml"))}
    if not path.is_file() and str(source) in recipes:
        return recipes[str(source)]
    if not path.exists():
        raise ConfigError(f"there is no config file {path}, and no such recipe (there is {', '.join(recipes)})")
    return path
