"""From a file, a packaged recipe or a mapping to a checked config."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from ramet.config.objects import lost_objects, misplaced_objects, unreachable_objects
from ramet.config.schema import NEMO_RL_ADVICE, Config, Mode
from ramet.config.validate import validate
from ramet.config.variables import Reference, references_in
from ramet.envs.mcp.settings import secrets_of_servers
from ramet.errors import ConfigError, Problem
from ramet.redaction import MASK, hiding, secrets_in, secrets_in_config
from ramet.runs.folder import RunFolder, has_records
from ramet.runtime.yaml_layers import layered, resolve
from ramet.settings import Gone, as_path, flattened

ConfigSource: TypeAlias = str | PathLike[str] | Mapping[str, Any]

RECIPES = Path(__file__).parent.parent / "recipes"


def read_config(source: ConfigSource, overrides: Iterable[str], mode: Mode) -> tuple[Config | None, list[Problem]]:
    """All the problems, and as much of the config as is sound, so that the caller can look for more."""
    top = source if isinstance(source, Mapping) else _config_file(source)
    written, problems = layered(top, overrides, amend=_follow_run_folder)
    values = resolve(written, problems, NEMO_RL_ADVICE.RESOLVER_HINTS)
    lost = list(lost_objects(values))
    if lost:
        return None, lost
    references = tuple(references_in(written, values))
    for key, value in flattened(values):
        if isinstance(value, str) and MASK in value:
            problems.append(Problem(key, "this secret was masked when the config was saved; give it again"))
    if mode == "train":
        _allow_a_start_that_is_gone(values)
    config, found = validate(values, mode)
    # A key that could not be resolved has been left out, and is not missing on top of that.
    reported = {problem.key for problem in problems}
    problems += [problem for problem in found if problem.key not in reported]
    if config is not None:
        misplaced = list(misplaced_objects(config))
        problems += [*misplaced, *unreachable_objects(config)]
        config = None if misplaced else config
    with hiding(_secrets(values, references)):
        problems = [problem.masked() for problem in problems]
    return config and config.with_references(references), problems


def secrets_of(config: Config) -> set[str]:
    """With those among the environment variables."""
    of_servers = (secrets_of_servers(settings.mcp_servers) for settings in config.env.named.values())
    return _secrets(config.model_dump(mode="json"), config.references).union(*of_servers)


def _secrets(values: dict[str, Any], references: Iterable[Reference]) -> set[str]:
    return secrets_in_config(values).union(secrets_in(dict(os.environ)), *(each.secrets() for each in references))


def _follow_run_folder(path: Path, values: dict[str, Any]) -> None:
    """A run folder's config means that folder, also once it is copied or moved."""
    if path.name == "config.yaml" and "format_version" in values and has_records(path.parent):
        values["run_dir"] = str(path.parent)


def _allow_a_start_that_is_gone(values: dict[str, Any]) -> None:
    """A run that resumes may no longer need the model that it started from."""
    with suppress(LookupError, TypeError, ValueError, ConfigError):  # Validation says what is wrong.
        folder, start = RunFolder(as_path(values["run_dir"])), as_path(values["policy"]["model_name"])
        saved = folder.saved_config() if any(folder.path.glob("checkpoints/step_*")) else None
        if saved and saved["policy"]["model_name"] == str(start) and not start.exists():
            values["policy"]["model_name"] = Gone(start)


def _config_file(source: str | PathLike[str]) -> Path:
    path = Path(source).expanduser()
    recipes = {file.parent.name: file for file in sorted(RECIPES.glob("*/config.yaml"))}
    if not path.is_file() and str(source) in recipes:
        return recipes[str(source)]
    if not path.exists():
        raise ConfigError(f"there is no config file {path}, and no such recipe (there is {', '.join(recipes)})")
    return path
