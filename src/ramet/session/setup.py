"""Opens a run's config, environments and data, and gathers all their problems into one error."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import partial

from ramet.config.load import ConfigSource, read_config, secrets_of
from ramet.config.schema import Config, Mode
from ramet.data.settings import DEFAULT_SET, SourceSettings
from ramet.data.table import Table
from ramet.envs.builtin.settings import BUILT_IN
from ramet.envs.user_code import open_user_code
from ramet.errors import ConfigError, ShardConfigError, masking_errors
from ramet.integrations.gym.family import GymFamily
from ramet.integrations.shards.cluster import Cluster
from ramet.integrations.shards.loading import Shards, open_shards
from ramet.integrations.shards.plan import SHARDING_KEYS, plan
from ramet.integrations.shards.routing import Dispatcher
from ramet.integrations.shards.runner import ShardedRunner
from ramet.integrations.verifiers import sources as verifiers
from ramet.judges.settings import KINDS
from ramet.providers.python import PythonLoader as EnvironmentLoader
from ramet.redaction import secrets_in
from ramet.session.inputs import Inputs

logger = logging.getLogger(__name__)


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
    stack.enter_context(masking_errors(secrets_of(config)))
    inputs, problems = Inputs(config), _Problems(found)
    loader = EnvironmentLoader(stack, open_user_code(_references(config), stack))
    all_known = await _open_environments(inputs, problems, loader, stack)
    stack.enter_context(masking_errors(secrets_in([gym.values() for gym in inputs.gyms])))
    _open_strategies(inputs, problems, loader)
    if all_known and problems.sound("env.nemo_gym"):
        problems += _unknown_names(inputs)
        if config.takes_vf_data:
            problems += _take_vf_data(inputs, mode, problems)
            config = inputs.config

    def tables(key: str, sources: Sequence[SourceSettings]) -> list[Table]:
        opened = []
        for given in sources if _Problems(found).sound(key) else ():
            with problems.collected():
                for each, repeats in _expanded(given, inputs, "train" if key == "data.train" else "eval"):
                    opened.append(Table(each, inputs.names, partial(inputs.problems_of, each), repeats))
                    stack.callback(opened[-1].close)
        return opened

    if mode != "serve" and inputs.names and all_known:
        inputs.validation = {name: tables("data.validation", each) for name, each in config.data.validation.items()}
        if mode != "eval" or not inputs.validation or config.data.holds_out:
            inputs.train = tables("data.train", config.data.train or [])
        for held_out in filter(None, (table.held_out for table in inputs.train)):
            inputs.validation.setdefault(DEFAULT_SET, []).append(held_out)
    if problems:
        raise (ShardConfigError if _is_sharded(inputs) else ConfigError)(*problems)
    return inputs


async def _open_environments(
    inputs: Inputs, problems: _Problems, loader: EnvironmentLoader, stack: AsyncExitStack
) -> bool:
    """Tells whether the names of all environments are known."""
    named, known = inputs.config.env.named, await _open_gym(inputs, problems, stack)
    sharded = inputs.shards.routes if inputs.shards else {}
    for name, settings in named.items():
        if problems.sound(f"env.{name}") and (known or not _is_sharded(inputs)):
            with problems.collected():
                served = settings.model_copy(update={"server": True}) if name in sharded else settings
                inputs.environments[name] = loader.load(name, served)
                if served.server and served.type in BUILT_IN:
                    _open_local_grader(inputs, name, loader)
    inputs.settings = dict(named)
    # Gym's rows name the agent of a server, not the server.
    aliases = {f"{name}_simple_agent": name for name in named}
    for gym in inputs.gyms:
        clashes = named.keys() & gym.config.entries.keys()
        problems += [f"env.{name}: the Gym config has an entry of this name too" for name in clashes]
        inputs.environments |= gym.environments
        inputs.settings |= gym.routes
        aliases |= gym.aliases
    await _open_verifiers(inputs, problems, stack)
    inputs.names = {name: name for name in inputs.settings}
    inputs.names |= {alias: name for alias, name in aliases.items() if alias not in inputs.names}
    # Those of a shard whose config is wrong, so that rows can still be checked.
    inputs.names |= {
        name: name for name in sharded if name not in (*inputs.names, *inputs.vf) and not problems.sound("env.nemo_gym")
    }
    if inputs.shards and not problems:
        _route_through_shards(inputs, inputs.shards)
    return known and problems.sound("env.vf")


def _open_local_grader(inputs: Inputs, name: str, loader: EnvironmentLoader) -> None:
    """Its server may have packages, or a sandbox, that this machine lacks."""
    settings = inputs.config.env.named[name].model_copy(update={"server": False})
    try:
        inputs.local_graders[name] = loader.load(name, settings)
    except ConfigError as error:
        logger.warning("The rows of %s are checked only as they are drawn. In this process, %s", name, error)


def _is_sharded(inputs: Inputs) -> bool:
    settings = inputs.config.env.nemo_gym
    return settings is not None and any(key in (settings.model_extra or {}) for key in SHARDING_KEYS)


async def _open_gym(inputs: Inputs, problems: _Problems, stack: AsyncExitStack) -> bool:
    settings = inputs.config.env.nemo_gym
    if settings is None or not problems.sound("env.nemo_gym"):
        return settings is None
    with problems.collected("env.nemo_gym"):
        if found := plan({**(settings.model_extra or {}), "config_paths": settings.config_paths}):
            inputs.shards = await open_shards(inputs.config, found, problems)
            return all(shard.entries for shard in inputs.shards.shards)
        inputs.gym = await GymFamily.load(settings)
        stack.push_async_callback(inputs.gym.close)
        problems += inputs.gym.unused().values()
        return True
    return False


def _route_through_shards(inputs: Inputs, opened: Shards) -> None:
    assert inputs.config.env.nemo_gym is not None
    dispatcher = Dispatcher(opened.routes, {shard.plan.name: shard.plan.replicas for shard in opened.shards})
    inputs.cluster = Cluster(dispatcher, inputs.fleet, by_load=inputs.config.env.nemo_gym.routing == "least_in_flight")
    for name, like in inputs.environments.items():
        if (route := name if name in opened.routes else name.partition("/")[0]) in opened.routes:
            inputs.environments[name] = ShardedRunner(name, route, like, inputs.cluster)


async def _open_verifiers(inputs: Inputs, problems: _Problems, stack: AsyncExitStack) -> None:
    names = list(inputs.config.env.vf) if problems.sound("env.vf") else []
    for name, found in (await verifiers.describe_all(inputs.config, names, stack)).items():
        if isinstance(found, ConfigError):
            problems.append(f"env.vf.{name}: {found}")
        elif name in inputs.settings or any(name in gym.config.entries for gym in inputs.gyms):
            problems.append(f"env.vf.{name}: the Gym config has an entry of this name too")
        else:
            inputs.vf[name] = found
            inputs.environments |= found.package.environments(found.members)
            inputs.settings |= {key: found.package.settings_of(member) for key, member in found.members.items()}


def _take_vf_data(inputs: Inputs, mode: Mode, known: list[str]) -> list[str]:
    """Fill the data in, and return the problems that it brings to light."""
    config = inputs.config
    config = inputs.config = config.model_copy(update={"data": verifiers.with_own_rows(config.data, inputs.vf)})
    if config.data.train is None and (mode == "train" or (mode == "eval" and not config.data.validation)):
        return ["data.train: is required, because no environment of env.vf has training rows"]
    return [problem for key, reason in config.conflicts_for(mode) if (problem := f"{key}: {reason}") not in known]


def _references(config: Config) -> Iterator[str]:
    """Of the user's code that has no server of its own."""
    for settings in config.env.named.values():
        if not settings.server:
            yield from settings.references
    yield from (judge.type for judge in config.judges.values() if judge.type not in KINDS)


def _open_strategies(inputs: Inputs, problems: _Problems, loader: EnvironmentLoader) -> None:
    for name, settings in inputs.config.judges.items():
        if settings.type not in KINDS and problems.sound(f"judges.{name}"):
            with problems.collected():
                key = f"judges.{name}.type"
                inputs.strategies[name] = loader.load_strategy(key, settings.type, settings.args, settings.timeout_s)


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
    if source.gym is None:
        yield source, 1
        return
    datasets = [dataset for gym in inputs.gyms for dataset in gym.datasets(source.gym)]
    if not datasets:
        known = sorted({name for gym in inputs.gyms for name in gym.dataset_names()})
        raise ConfigError(f"the Gym config declares no dataset of the type or name {source.gym!r}; it has {known}")
    for path, name, repeats in datasets:
        share = source.weight and source.weight / len(datasets)
        yield source.model_copy(update={"gym": None, "path": path, "env": source.env or name, "weight": share}), repeats
