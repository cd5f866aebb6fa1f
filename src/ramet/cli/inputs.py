"""Everything about a run that can be checked without a model: config, environments and data."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from ramet.config.load import ConfigSource, read_config
from ramet.config.schema import Config, Mode
from ramet.data.settings import SourceSettings
from ramet.data.table import Table
from ramet.envs.base import Environment
from ramet.envs.loading import EnvironmentLoader
from ramet.errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Inputs:
    config: Config
    environments: dict[str, Environment]
    train: list[Table]
    validation: dict[str, list[Table]]

    def in_folder(self, run_dir: Path) -> Self:
        return replace(self, config=self.config.model_copy(update={"run_dir": run_dir}))


def open_inputs(source: ConfigSource, overrides: Iterable[str], mode: Mode, stack: AsyncExitStack) -> Inputs:
    """Raises one `ConfigError` with the problems of all three. `stack` closes what was opened."""
    config, problems = read_config(source, overrides, mode)
    if config is None:
        raise ConfigError(*problems)
    unsound = [problem.partition(": ")[0] + "." for problem in problems]

    def attempt(key: str, build: Callable[..., T], *arguments: Any) -> T | None:
        """Build what lies under `key`, unless its settings are wrong, which would only cause further errors."""
        try:
            return None if any(other.startswith(f"{key}.") for other in unsound) else build(*arguments)
        except ConfigError as error:
            problems.extend(problem for problem in error.problems if problem not in problems)
            return None

    def tables(key: str, sources: Sequence[SourceSettings]) -> list[Table]:
        opened = [table for source in sources if (table := attempt(key, Table, source, config.env)) is not None]
        for table in opened:
            stack.callback(table.close)
        return opened

    loader, environments = EnvironmentLoader(), {}
    for name, settings in config.env.items():
        if (environment := attempt(f"env.{name}", loader.load, name, settings)) is not None:
            environments[name] = environment
            stack.push_async_callback(environment.close)
    validation = {name: tables("data.validation", sources) for name, sources in config.data.validation.items()}
    train = tables("data.train", config.data.train or []) if mode == "train" or not validation else []
    if problems:
        raise ConfigError(*problems)
    return Inputs(config, environments, train, validation)
