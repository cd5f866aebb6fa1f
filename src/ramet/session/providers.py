"""Opens a provider for each section of `env`."""

import tempfile
from collections.abc import Collection
from contextlib import AsyncExitStack
from pathlib import Path

from ramet.config.schema import Config
from ramet.envs.loading import EnvironmentLoader
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, Problem, Problems
from ramet.integrations.gym.provider import AttachedProvider, GymProvider
from ramet.integrations.gym.settings import KEY as GYM
from ramet.integrations.shards.checks import Shards, load_shards
from ramet.integrations.shards.plan import plan
from ramet.integrations.shards.provider import ShardsProvider
from ramet.integrations.verifiers.provider import VerifiersProvider
from ramet.providers.base import Provider, Providers
from ramet.providers.openenv import OpenEnvProvider
from ramet.providers.python import PythonProvider
from ramet.runtime.coroutines import all_of
from ramet.runtime.servers.launcher import Fleet


async def open_providers(
    config: Config, loader: EnvironmentLoader, fleet: Fleet, problems: Problems, stack: AsyncExitStack
) -> tuple[Provider, dict[str, str]]:
    """Also gives the environment behind each name that a row may use, or nothing if a problem hides some names.

    The caller closes the provider, which closes its members.
    """
    named, gym = config.env.named, await _load_gym(config, problems)
    routes = gym.routes if isinstance(gym, Shards) else {}
    has_all_names = gym is not None and (not isinstance(gym, Shards) or all(shard.entries for shard in gym.shards))
    python = {}
    if has_all_names or not (config.env.nemo_gym and config.env.nemo_gym.is_sharded):
        python = _load_python(config, routes, loader, problems)
    packages = await _load_verifiers(config, problems, stack)

    if isinstance(gym, Shards):
        on_shards = [each for name, each in (python | packages).items() if name in routes]
        gym = ShardsProvider(gym, on_shards, config.policy.tokenizer_name, fleet)
    gym = gym or Providers([])
    for name in [*named, *packages]:
        if name in gym.server_kinds:
            key = f"env.{name}" if name in named else f"env.vf.{name}"
            problems.append(Problem(key, "the Gym config has an entry of this name too"))
    here = [each for name, each in python.items() if name not in routes]
    provider = Providers([*here, gym, *(each for name, each in packages.items() if name not in routes)])
    if not has_all_names or problems.concern("env.vf"):
        return provider, {}

    # With the environments that have failed to load, so that rows can still be checked.
    broken = [name for name in routes if name not in (*provider.aliases, *packages) and problems.concern(GYM)]
    names = {name: name for name in [*named, *provider.environments, *broken]}
    # Gym's rows name the agent of a server, not the server.
    aliases = {f"{name}_simple_agent": name for name in named} | dict(provider.aliases)
    return provider, names | {alias: name for alias, name in aliases.items() if alias not in names}


async def _load_gym(config: Config, problems: Problems) -> Provider | Shards | None:
    """None if its config is wrong."""
    settings = config.env.nemo_gym
    if settings is None:
        return Providers([])
    if problems.concern(GYM):
        return None
    with problems.collected(GYM):
        cluster = plan({**(settings.model_extra or {}), "config_paths": settings.config_paths})
        if cluster:
            return await load_shards(settings, cluster, config.env.named, config.env.vf, problems)
        gym = await GymProvider.load(settings)
        problems += gym.unused().values()
        return gym
    return None


def _load_python(
    config: Config, sharded: Collection[str], loader: EnvironmentLoader, problems: Problems
) -> dict[str, Provider]:
    providers: dict[str, Provider] = {}
    for name, settings in config.env.named.items():
        if problems.concern(f"env.{name}"):
            continue
        if name in sharded:
            settings = settings.model_copy(update={"server": True})
        with problems.collected():
            providers[name] = _provider(name, settings, loader)
    return providers


def _provider(name: str, settings: EnvironmentSettings, loader: EnvironmentLoader) -> Provider:
    if settings.url:
        return AttachedProvider(name, settings)
    if settings.openenv:
        return OpenEnvProvider(name, settings, loader)
    return PythonProvider(name, settings, loader)


async def _load_verifiers(config: Config, problems: Problems, stack: AsyncExitStack) -> dict[str, Provider]:
    """Side by side, as each may take minutes. One that fails to load has no environments."""
    sections = {} if problems.concern("env.vf") else config.env.vf
    providers = [VerifiersProvider(name, each, config.policy.tokenizer_name, {}) for name, each in sections.items()]

    async def load(provider: VerifiersProvider) -> Problem | None:
        try:
            await provider.load(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-rows-"))))
        except ConfigError as error:
            return Problem(f"env.vf.{provider.name}", str(error))
        return None

    try:
        problems += filter(None, await all_of(map(load, providers)))
    except BaseException:
        await Providers(providers).close()
        raise
    return {each.name: each for each in providers}
