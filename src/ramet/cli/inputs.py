"""Everything about a run that can be checked without a model: config, environments and data."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from ramet.cli import verifiers
from ramet.config.load import ConfigSource, read_config
from ramet.config.schema import Config, Mode
from ramet.data.settings import SourceSettings
from ramet.data.table import Table
from ramet.envs.base import Environment
from ramet.envs.gym.family import GymFamily
from ramet.envs.loading import EnvironmentLoader, blaming
from ramet.envs.route_settings import RouteSettings
from ramet.errors import BadInput, ConfigError, complaint
from ramet.fleet.launcher import Fleet
from ramet.judges.base import ComparisonStrategy
from ramet.judges.settings import KINDS
from ramet.records import Row
from ramet.rewards.shaping.lengths import LengthPenalty


@dataclass
class Inputs:
    config: Config
    environments: dict[str, Environment] = field(default_factory=dict)
    settings: dict[str, RouteSettings] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    """From every name that a row may use to its environment."""
    strategies: dict[str, ComparisonStrategy] = field(default_factory=dict)
    """The judges that are the user's own classes."""
    gym: GymFamily | None = None
    vf: dict[str, verifiers.Described] = field(default_factory=dict)
    fleet: Fleet = field(default_factory=Fleet)
    train: list[Table] = field(default_factory=list)
    validation: dict[str, list[Table]] = field(default_factory=dict)

    @cached_property
    def _lengths(self) -> LengthPenalty | None:
        settings = self.config.shaping.length_penalty
        return LengthPenalty(settings, effort=None, tokenizer=None) if settings else None

    def key_of(self, name: str) -> str:
        if (package := name.partition("/")[0]) in self.config.env.vf:
            return f"env.vf.{package}"
        return f"env.{name}" if name in self.config.env.named else "env.nemo_gym"

    def check_row(self, name: str, row: Row) -> None:
        try:
            if name in self.environments:
                self.environments[name].check_row(row)
            if self._lengths is not None:
                self._lengths.profile(name, row)
        except Exception as error:
            raise BadInput(f"for {name}, {complaint(error)}") from error


class _Problems(list[str]):
    def sound(self, key: str) -> bool:
        """Building what has wrong settings would only cause further errors."""
        return not any(
            problem.partition(": ")[0].startswith(f"{key}.") or problem.startswith(f"{key}: ") for problem in self
        )

    @contextmanager
    def collected(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            found = (problem if problem.startswith(key) else f"{key}: {problem}" for problem in error.problems)
            self.extend([problem for problem in found if problem not in self])


async def open_inputs(source: ConfigSource, overrides: Iterable[str], mode: Mode, stack: AsyncExitStack) -> Inputs:
    """Raises one `ConfigError` with the problems of all three. `stack` closes what was opened."""
    config, found = read_config(source, overrides, mode)
    if config is None:
        raise ConfigError(*found)
    inputs, problems = Inputs(config), _Problems(found)
    loader = EnvironmentLoader(stack)
    await _open_environments(inputs, problems, loader, stack)
    _open_strategies(inputs, problems, loader, stack)
    all_known = problems.sound("env.nemo_gym") and problems.sound("env.vf")
    if all_known:
        problems += _unknown_names(inputs)
        if config.takes_vf_data:
            problems += _take_vf_data(inputs, mode, problems)
            config = inputs.config

    def tables(key: str, sources: Sequence[SourceSettings]) -> list[Table]:
        opened = []
        for given in sources if _Problems(found).sound(key) else ():
            with problems.collected():
                for each, repeats in _expanded(given, inputs, "train" if key == "data.train" else "eval"):
                    opened.append(Table(each, inputs.names, inputs.check_row, repeats))
                    stack.callback(opened[-1].close)
        return opened

    if mode != "serve" and inputs.names and all_known:
        inputs.validation = {name: tables("data.validation", each) for name, each in config.data.validation.items()}
        if mode != "eval" or not inputs.validation:
            inputs.train = tables("data.train", config.data.train or [])
    if problems:
        raise ConfigError(*problems)
    return inputs


async def _open_environments(
    inputs: Inputs, problems: _Problems, loader: EnvironmentLoader, stack: AsyncExitStack
) -> None:
    named = inputs.config.env.named
    for name, settings in named.items():
        if problems.sound(f"env.{name}"):
            with problems.collected():
                inputs.environments[name] = loader.load(name, settings)
    inputs.settings = dict(named)
    # Gym's rows name the agent of a server, not the server.
    aliases = {f"{name}_simple_agent": name for name in named}
    if inputs.config.env.nemo_gym is not None and problems.sound("env.nemo_gym"):
        with problems.collected("env.nemo_gym"):
            gym = inputs.gym = await GymFamily.load(inputs.config.env.nemo_gym)
            stack.push_async_callback(gym.close)
            problems += [
                f"env.{name}: the Gym config has an entry of this name too"
                for name in named.keys() & gym.config.entries.keys()
            ]
            inputs.environments |= gym.environments
            inputs.settings |= gym.routes
            aliases |= gym.aliases
    await _open_verifiers(inputs, problems, stack)
    inputs.names = {name: name for name in inputs.settings}
    inputs.names |= {alias: name for alias, name in aliases.items() if alias not in inputs.names}


async def _open_verifiers(inputs: Inputs, problems: _Problems, stack: AsyncExitStack) -> None:
    names = list(inputs.config.env.vf) if problems.sound("env.vf") else []
    for name, found in (await verifiers.describe_all(inputs.config, names, stack)).items():
        if isinstance(found, ConfigError):
            problems.append(f"env.vf.{name}: {found}")
        elif name in inputs.settings or (inputs.gym and name in inputs.gym.config.entries):
            problems.append(f"env.vf.{name}: the Gym config has an entry of this name too")
        else:
            inputs.vf[name] = found
            inputs.environments |= found.package.environments(found.members)
            inputs.settings |= dict.fromkeys(found.members, found.package.settings)


def _take_vf_data(inputs: Inputs, mode: Mode, known: list[str]) -> list[str]:
    """Fill the data in, and return the problems that it brings to light."""
    config = inputs.config
    config = inputs.config = config.model_copy(update={"data": verifiers.with_own_rows(config.data, inputs.vf)})
    if config.data.train is None and (mode == "train" or (mode == "eval" and not config.data.validation)):
        return ["data.train: is required, because no environment of env.vf has training rows"]
    return [problem for key, reason in config.conflicts_for(mode) if (problem := f"{key}: {reason}") not in known]


def _open_strategies(inputs: Inputs, problems: _Problems, loader: EnvironmentLoader, stack: AsyncExitStack) -> None:
    for name, settings in inputs.config.judges.items():
        if settings.type not in KINDS and problems.sound(f"judges.{name}"):
            with problems.collected(), blaming(f"judges.{name}.type", settings.type):
                strategy = inputs.strategies[name] = loader.find(settings.type)(**settings.args)
                if not inspect.iscoroutinefunction(getattr(strategy, "compare", None)):
                    raise ConfigError("should define `async def compare`")
                inspect.signature(strategy.compare).bind("conversation", "responses", "principle", "reference")
                if inspect.iscoroutinefunction(close := getattr(strategy, "close", None)):
                    stack.push_async_callback(close)


def _unknown_names(inputs: Inputs) -> Iterator[str]:
    config, known = inputs.config, list(inputs.settings)
    for judge, settings in config.judges.items():
        for name in (name for name in settings.agent_names or () if name not in (*inputs.names, *inputs.vf)):
            yield f"judges.{judge}.agent_names: there is no environment or agent {name!r}; there are {known}"
    for name in config.shaping.length_penalty.agent_overrides if config.shaping.length_penalty else ():
        if name not in known:
            yield f"shaping.length_penalty.agent_overrides.{name}: is none of the environments {known}"


def _expanded(source: SourceSettings, inputs: Inputs, split: str) -> Iterator[tuple[SourceSettings, int]]:
    if source.vf is not None:
        yield verifiers.as_file(source, inputs.vf, split), 1
        return
    if source.gym is None or inputs.gym is None:
        yield source, 1
        return
    datasets = list(inputs.gym.datasets(source.gym))
    for path, name, repeats in datasets:
        share = source.weight and source.weight / len(datasets)
        yield source.model_copy(update={"gym": None, "path": path, "env": source.env or name, "weight": share}), repeats
