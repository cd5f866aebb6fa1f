"""What one instance of a shard consists of.

Both ends build the same parts from the same contents: the instance to launch their servers, and the run to call them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ramet.envs.runner import Runner
from ramet.envs.settings import EnvironmentSettings
from ramet.gateway.remote import RemoteRunner
from ramet.gateway.services import Services
from ramet.integrations.gym.family import GymFamily
from ramet.integrations.gym.settings import GymSettings
from ramet.integrations.verifiers.package import VerifiersPackage
from ramet.integrations.verifiers.runner import Member
from ramet.integrations.verifiers.settings import VerifiersSettings
from ramet.runtime.coroutines import all_of
from ramet.runtime.servers.supervisor import ServerSpec
from ramet.settings import Settings


class ShardContents(Settings):
    """`variables` are Gym's top-level keys, of which the launcher reads some."""

    gym: GymSettings | None
    python: dict[str, EnvironmentSettings]
    vf: dict[str, VerifiersSettings]
    tokenizer: str
    variables: dict[str, Any]


class ShardEnvironments:
    """`members` are those of each `verifiers` package, and are needed only to call them."""

    def __init__(
        self, contents: ShardContents, gym: GymFamily | None, members: Mapping[str, Mapping[str, Member]]
    ) -> None:
        remote = {name: RemoteRunner(name, settings) for name, settings in contents.python.items()}
        packages = [VerifiersPackage(name, settings, contents.tokenizer) for name, settings in contents.vf.items()]
        self.environments: dict[str, Runner] = {**(gym.environments if gym else {}), **remote}
        for package in packages:
            self.environments |= package.environments(members.get(package.name, {}))
        self._hosted: list[GymFamily | RemoteRunner | VerifiersPackage] = [*remote.values(), *packages]
        self._hosted += [gym] if gym else []

    def entries(self, gateway_url: str) -> Sequence[ServerSpec]:
        return [entry for each in self._hosted for entry in each.entries(gateway_url)]

    async def connect(self, services: Services) -> None:
        await all_of(each.connect(services) for each in self._hosted)

    async def close(self) -> None:
        await all_of(each.close() for each in self._hosted)
