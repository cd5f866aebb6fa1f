"""What one instance of a shard consists of.

Both ends build the same providers from the same contents: the instance to launch the servers, and the run to call them.
"""

from collections.abc import Mapping
from typing import Any

from ramet.envs.settings import EnvironmentSettings
from ramet.integrations.gym.provider import GymProvider
from ramet.integrations.gym.settings import GymSettings
from ramet.integrations.verifiers.provider import VerifiersProvider
from ramet.integrations.verifiers.runner import Member
from ramet.integrations.verifiers.settings import VerifiersSettings
from ramet.providers.base import Provider, Providers
from ramet.providers.python import PythonProvider
from ramet.settings import Settings


class ShardContents(Settings):
    """`variables` are Gym's top-level keys, of which the launcher reads some."""

    gym: GymSettings | None
    python: dict[str, EnvironmentSettings]
    vf: dict[str, VerifiersSettings]
    tokenizer: str
    variables: dict[str, Any]

    def providers(self, gym: GymProvider | None, members: Mapping[str, Mapping[str, Member]]) -> Providers:
        """`members` are those of each `verifiers` package, and are needed only to call them."""
        providers: list[Provider] = [PythonProvider(name, settings, None) for name, settings in self.python.items()]
        for name, settings in self.vf.items():
            providers.append(VerifiersProvider(name, settings, self.tokenizer, members.get(name, {})))
        return Providers([*providers, gym] if gym else providers)
