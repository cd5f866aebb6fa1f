"""The one protocol through which a session knows every family of environments."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ramet.data.settings import SourceSettings
from ramet.envs.route_settings import RouteSettings
from ramet.envs.runner import Runner
from ramet.gateway.callers import Caller
from ramet.gateway.services import Services
from ramet.records import Metrics
from ramet.runtime.coroutines import all_of
from ramet.runtime.servers.launcher import Launcher
from ramet.runtime.servers.supervisor import ServerSpec


@dataclass(frozen=True, slots=True)
class ProvidedEnvironment:
    key: str
    """The config section that it comes from."""
    settings: RouteSettings
    runner: Runner
    row_checker: Runner
    """Checks rows up front. It differs from `runner` if that one is in another process."""
    ignored_source_keys: Mapping[str, str] = field(default_factory=dict)
    """The keys of a data source that have no effect on it, each with the reason."""


class Dataset(NamedTuple):
    source: SourceSettings
    """It names a file."""
    repeats: int = 1


class Provider:
    """Environments, and what they need in order to run. Building one starts no server.

    A session launches `servers`, calls `connect` once they all answer, and calls `close` at the end.
    """

    environments: Mapping[str, ProvidedEnvironment]
    aliases: Mapping[str, str] = {}
    """Other names by which a row may ask for an environment."""
    server_kinds: Mapping[str, str] = {}
    """What `ramet status` calls each server, if not `environment`."""
    needs_gateway = True
    unrecorded_caller: Callable[[dict[str, Any]], Awaitable[Caller]] | None = None
    """Answers the model calls that name no rollout."""

    def datasets(self, source: SourceSettings, split: str) -> list[Dataset]:
        """Those of its own that a source names. `split` is `train` or `eval`."""
        return []

    def dataset_names(self) -> set[str]:
        return set()

    def default_sources(self, split: str) -> list[SourceSettings]:
        """For a config that names no training data."""
        return []

    def secrets(self) -> set[str]:
        """Those in files that it has read itself."""
        return set()

    def servers(self, gateway_url: str) -> Sequence[ServerSpec]:
        return ()

    def configure(self, launcher: Launcher) -> Launcher:
        """The launcher, with the ports, venvs and logs that this provider's settings ask for."""
        return launcher

    async def connect(self, services: Services) -> None:
        pass

    def remote_servers(self) -> list[dict[str, Any]]:
        """For `ramet status`, the servers that it runs elsewhere."""
        return []

    def take_metrics(self) -> Metrics:
        """Since the last call."""
        return {}

    async def close(self) -> None:
        pass


class Providers(Provider):
    """Several as one."""

    def __init__(self, members: Sequence[Provider]) -> None:
        self.members = members
        self.environments = {name: provided for each in members for name, provided in each.environments.items()}
        self.aliases = {alias: name for each in members for alias, name in each.aliases.items()}
        self.server_kinds = {name: kind for each in members for name, kind in each.server_kinds.items()}
        self.needs_gateway = any(each.needs_gateway for each in members)
        self.unrecorded_caller = next((each.unrecorded_caller for each in members if each.unrecorded_caller), None)

    def datasets(self, source: SourceSettings, split: str) -> list[Dataset]:
        return [dataset for each in self.members for dataset in each.datasets(source, split)]

    def dataset_names(self) -> set[str]:
        return {name for each in self.members for name in each.dataset_names()}

    def default_sources(self, split: str) -> list[SourceSettings]:
        return [source for each in self.members for source in each.default_sources(split)]

    def secrets(self) -> set[str]:
        return {secret for each in self.members for secret in each.secrets()}

    def servers(self, gateway_url: str) -> Sequence[ServerSpec]:
        return [server for each in self.members for server in each.servers(gateway_url)]

    def configure(self, launcher: Launcher) -> Launcher:
        for each in self.members:
            launcher = each.configure(launcher)
        return launcher

    async def connect(self, services: Services) -> None:
        await all_of(each.connect(services) for each in self.members)

    def remote_servers(self) -> list[dict[str, Any]]:
        return [server for each in self.members for server in each.remote_servers()]

    def take_metrics(self) -> Metrics:
        return {name: value for each in self.members for name, value in each.take_metrics().items()}

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self.members))
