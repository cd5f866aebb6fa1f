"""Opens a session, and gathers the problems of its config, its environments and its data into one error."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AsyncExitStack

from ramet.config.conflicts import conflicts_of
from ramet.config.load import ConfigSource, read_config, secrets_of
from ramet.config.objects import with_objects_held
from ramet.config.schema import Config, Mode
from ramet.data.settings import DEFAULT_SET
from ramet.envs.loading import EnvironmentLoader
from ramet.envs.user_code import open_user_code
from ramet.errors import ConfigError, Problem, Problems, ShardConfigError, masking_errors
from ramet.judges.base import ComparisonStrategy
from ramet.judges.settings import KINDS
from ramet.providers.base import ProvidedEnvironment, Provider
from ramet.rewards.shaping.lengths import LengthPenalty
from ramet.runtime.coroutines import all_of
from ramet.runtime.objects import is_object
from ramet.runtime.servers.launcher import Fleet
from ramet.session.providers import open_providers
from ramet.session.session import Session
from ramet.session.sources import SourceReader
from ramet.settings import flattened


async def open_session(source: ConfigSource, overrides: Iterable[str], mode: Mode, stack: AsyncExitStack) -> Session:
    """`stack` closes what was opened."""
    if isinstance(source, Mapping):
        source = with_objects_held(source, stack)
    config, found = read_config(source, overrides, mode)
    if config is None:
        raise ConfigError(*found)
    stack.enter_context(masking_errors(secrets_of(config)))
    problems, fleet = Problems(found), Fleet()
    loader = EnvironmentLoader(stack, open_user_code(_user_code(config), stack))
    provider, names = await open_providers(config, loader, fleet, problems, stack)
    closing = await stack.enter_async_context(AsyncExitStack())
    closing.push_async_callback(provider.close)
    stack.enter_context(masking_errors(provider.secrets()))
    strategies = _load_strategies(config, loader, problems)
    _load_hooks(config, mode, problems)
    if names and not problems.concern("env.nemo_gym"):
        problems += _unknown_names(config, names)
        if config.takes_vf_data:
            config = _with_default_data(config, provider, mode, problems)

    train, validation = [], {}
    if names and mode != "serve":
        penalty = config.shaping.length_penalty
        lengths = LengthPenalty(penalty, effort=None, tokenizer=None) if penalty else None
        reader = SourceReader(provider, names, lengths, problems, stack)
        if not Problems(found).concern("data.validation"):
            validation = {name: reader.tables(sources, "eval") for name, sources in config.data.validation.items()}
        needs_train = mode != "eval" or not config.data.validation or config.data.holds_out
        if needs_train and not Problems(found).concern("data.train"):
            train = reader.tables(config.data.train or [], "train")
        for table in train:
            if table.held_out:
                validation.setdefault(DEFAULT_SET, []).append(table.held_out)
    if not problems:
        await all_of(_open_toolsets(each, problems) for each in provider.environments.values())
    if problems:
        is_sharded = config.env.nemo_gym and config.env.nemo_gym.is_sharded
        raise (ShardConfigError if is_sharded else ConfigError)(*problems)
    return Session(config, provider, closing.aclose, fleet, names, strategies, train, validation)


async def _open_toolsets(environment: ProvidedEnvironment, problems: Problems) -> None:
    with problems.collected(environment.key):
        await environment.runner.open_toolsets()


def _user_code(config: Config) -> Iterator[str]:
    """The references to code that has no server of its own, and to the objects among its arguments."""
    sections = config.model_dump(include={"env", "judges"})
    yield from (value for _, value in flattened(sections) if is_object(value))
    for settings in config.env.named.values():
        if not settings.server:
            yield from settings.references
    yield from (judge.type for judge in config.judges.values() if judge.type not in KINDS)


def _load_strategies(config: Config, loader: EnvironmentLoader, problems: Problems) -> dict[str, ComparisonStrategy]:
    strategies = {}
    for name, judge in config.judges.items():
        if judge.type not in KINDS and not problems.concern(f"judges.{name}"):
            with problems.collected():
                strategies[name] = loader.load_strategy(f"judges.{name}.type", judge.type, judge.args, judge.timeout_s)
    return strategies


def _load_hooks(config: Config, mode: Mode, problems: Problems) -> None:
    """So that a wrong one is refused before anything starts. The settings keep the stages and the estimator."""
    for stage in config.shaping.custom:
        with problems.collected():
            _ = stage.hook
    if mode == "train":
        with problems.collected():
            _ = config.grpo.adv_estimator.estimator
        with problems.collected():
            config.loss_fn.load_custom()


def _unknown_names(config: Config, names: Mapping[str, str]) -> Iterator[Problem]:
    known = list(dict.fromkeys(names.values()))
    for judge, settings in config.judges.items():
        for name in settings.agent_names or ():
            if name not in names and name not in config.env.vf:
                reason = f"there is no environment or agent {name!r}; there are {known}"
                yield Problem(f"judges.{judge}.agent_names", reason)
    if config.shaping.length_penalty:
        for name in config.shaping.length_penalty.agent_overrides:
            if name not in known:
                yield Problem(f"shaping.length_penalty.agent_overrides.{name}", f"is none of the environments {known}")


def _with_default_data(config: Config, provider: Provider, mode: Mode, problems: Problems) -> Config:
    """With the environments' own rows, which may bring more problems to light."""
    train, validation = provider.default_sources("train"), config.data.validation
    if not validation and provider.default_sources("eval"):
        validation = {DEFAULT_SET: provider.default_sources("eval")}
    data = config.data.model_copy(update={"train": train or None, "validation": validation})
    config = config.model_copy(update={"data": data})
    if not train and (mode == "train" or (mode == "eval" and not validation)):
        problems.append(Problem("data.train", "is required, because no environment of env.vf has training rows"))
    else:
        problems += [Problem(*each) for each in conflicts_of(config, mode) if not problems.concern(each[0])]
    return config
