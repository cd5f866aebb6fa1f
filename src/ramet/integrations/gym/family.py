"""Everything under `env.nemo_gym`: an environment for each agent, their datasets, and the servers behind them."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from ramet.envs.route_settings import RouteSettings
from ramet.envs.runner import Runner
from ramet.errors import ConfigError
from ramet.gateway.services import DEFAULT_CONCURRENCY, Services
from ramet.integrations.gym.agent import GymAgent, UnrecordedCallers
from ramet.integrations.gym.compose import MissingFile, Tree
from ramet.integrations.gym.entries import AGENTS, POLICY, RELAYS, RESOURCES, GymEntry, kinds_of, resolved
from ramet.integrations.gym.keys import unused_keys
from ramet.integrations.gym.launching import Installation
from ramet.integrations.gym.models import HostedModel
from ramet.integrations.gym.resources import GymResources
from ramet.integrations.gym.settings import GymSettings
from ramet.integrations.gym.sources import read_tree
from ramet.runtime.http.client import Client, within_file_limit
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.servers.supervisor import ServerSpec


class BrokenConfig(ConfigError):
    """`entries` has the kinds of each entry, so that what lies between shards can still be checked."""

    entries: dict[str, list[str]]


class GymFamily:
    """`environments` and `routes` are by agent. A resources server that no agent uses is an environment itself."""

    def __init__(
        self, settings: GymSettings, installation: Installation, tree: Tree, unrecorded: UnrecordedCallers
    ) -> None:
        self.settings = settings
        self.unrecorded = unrecorded
        self.config = resolved(tree, f"http://{LOOPBACK}")
        self.environments: dict[str, Runner] = {}
        self.routes: dict[str, RouteSettings] = {}
        self._installation, self._tree = installation, tree
        self._concurrency = within_file_limit(settings.max_concurrency or DEFAULT_CONCURRENCY, files_each=2)
        self._agent_slots = asyncio.Semaphore(self._concurrency)
        self._servers: dict[str, str] = {}
        """The entry that each environment calls."""
        self._clients: dict[str, Client] = {}
        agents = self.config.of_kind(AGENTS)
        used = [agent.refers_to("resources_server") for agent in agents]
        for entry in [*agents, *(entry for entry in self.config.of_kind(RESOURCES) if entry.name not in used)]:
            self._add(entry)
        self.aliases = {
            name: agent.name for agent, name in zip(agents, used, strict=True) if name and used.count(name) == 1
        }

    @classmethod
    async def load(cls, settings: GymSettings) -> Self:
        """Installs Gym only if a config or a server is under no other root. Starts nothing."""
        installation = Installation(settings)
        while True:
            tree: Tree = {}
            try:
                family = cls(
                    settings, installation, tree := await read_tree(settings, installation), UnrecordedCallers()
                )
                family._check()
                return family
            except ConfigError as error:
                broken = BrokenConfig(*error.problems)
                if isinstance(error, MissingFile):
                    if not installation.has_gym and _in_gyms_layout(str(error)):
                        await installation.install()
                        continue
                    broken = BrokenConfig(f"env.nemo_gym: {error} ({', '.join(map(str, installation.roots))})")
                broken.entries = {
                    name: kinds for name, node in tree.items() if (kinds := kinds_of(node)) not in ([], [RELAYS])
                }
                raise broken from error

    def copy(self, settings: GymSettings, unrecorded: UnrecordedCallers) -> Self:
        """The same environments, for other servers."""
        return type(self)(settings, self._installation, self._tree, unrecorded)

    @property
    def gpus(self) -> int:
        return sum(
            model.count * model.gpus_each
            for entry in self.launched()
            if (model := HostedModel.of(entry, self.settings))
        )

    def values(self) -> list[Any]:
        return [self.config.variables, *(entry.fields for entry in self.config.entries.values())]

    def unused(self) -> dict[str, str]:
        """The problem with each of the user's keys that nothing here reads."""
        given = (self.settings.model_extra or {}).keys() & self.config.variables.keys()
        return unused_keys(given, repr(self._tree), self.config.entries) | {
            f"attach.{name}": f"env.nemo_gym.attach.{name}: the Gym config has only {list(self.config.entries)}"
            for name in self.settings.attach.keys() - self.config.entries.keys()
        }

    def datasets(self, which: str) -> Iterator[tuple[Path, str, int]]:
        """(file, environment, repeats) of each dataset of a type, or with a name."""
        chosen = [pair for pair in self._declared() if pair[1]["type"] == which]
        chosen = chosen or [pair for pair in self._declared() if pair[1].get("name") == which]
        # Gym also files as examples some large sets that it does not ship.
        shipped = [pair for pair in chosen if self._installation.find(pair[1]["jsonl_fpath"])]
        for entry, dataset in (which == "example" and shipped) or chosen:
            if (path := self._installation.find(dataset["jsonl_fpath"])) is None:
                origin = dataset.get("source") or dataset.get("huggingface_identifier") or dataset.get("prepare_script")
                hint = f". Gym's own commands get it from {origin}" if origin else ""
                raise ConfigError(f"the dataset {dataset['jsonl_fpath']} of {entry.name} is under no search root{hint}")
            if (name := self.aliases.get(entry.name, entry.name)) not in self.environments:
                raise ConfigError(f"several agents use {entry.name}, so declare its dataset on one of them")
            yield path, name, dataset.get("num_repeats", 1)

    def dataset_names(self) -> set[str]:
        return {str(each.get(key)) for _, each in self._declared() for key in ("type", "name")}

    def _declared(self) -> list[tuple[GymEntry, dict[str, Any]]]:
        return [(entry, each) for entry in self.config.entries.values() for each in entry.fields.get("datasets") or ()]

    def entries(self, gateway_url: str) -> Sequence[ServerSpec]:
        config = resolved(self._tree, gateway_url)
        known = self._attached() | {POLICY: gateway_url}
        entries: list[ServerSpec] = []
        for entry in (config.entries[each.name] for each in self.launched()):
            model = HostedModel.of(entry, self.settings)
            entries += model.entries() if model else ()
            if model is None or model.is_served_by_gym:
                entries.append(self._installation.entry(entry, config, known, model))
        return entries

    async def connect(self, services: Services) -> None:
        urls = dict(services.urls) | self._attached()
        for name, server in self._servers.items():
            if server not in self._clients:
                self._clients[server] = Client(
                    urls[server],
                    f"the server {server}",
                    token=None if server in self._attached() else services.token,
                    connections=None if isinstance(self.environments[name], GymAgent) else self._concurrency,
                    timeout_s=None,
                )
                await self._clients[server].require()
            environment = self.environments[name]
            assert isinstance(environment, GymAgent | GymResources)
            environment.client, environment.fleet = self._clients[server], services.fleet
            if isinstance(environment, GymAgent):
                environment.gateway = services.gateway

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    def _add(self, entry: GymEntry) -> None:
        fields = self.config.variables | entry.fields
        own = {name: getattr(self.settings, name) for name in RouteSettings.model_fields}
        server = entry.name if entry.kind == RESOURCES else entry.refers_to("resources_server")
        simple = entry.implementation == "simple_agent" and entry.refers_to("model_server") == POLICY
        played_here = simple and not self.settings.launch_simple_agent and entry.name not in self.settings.attach
        verifier = self.config.entries[server].fields if server in self.config.entries else {}
        in_groups = verifier.get("num_rollouts_per_prompt") not in (None, 0, 1)
        environment: Runner
        if server and (entry.kind == RESOURCES or played_here):
            reward = float(fields.get("skip_verification_reward") or 0) if fields.get("skip_verification") else None
            environment = GymResources(
                self._concurrency, reward, self.unrecorded.serving_for, verifies_groups=in_groups
            )
        else:
            environment, server = GymAgent(self.unrecorded, self._agent_slots, verifies_groups=in_groups), entry.name
        limits = (simple and entry.fields.get("max_steps"), own["max_rollout_turns"])
        own["max_rollout_turns"] = min(filter(None, limits), default=None)
        self.environments[entry.name], self.routes[entry.name] = environment, RouteSettings(**own)
        self._servers[entry.name] = server

    def _attached(self) -> dict[str, str]:
        entries = self.config.entries.values() if self.settings.head_url else ()
        published = {
            e.name: f"http://{e.fields.get('host')}:{e.fields.get('port')}" for e in entries if e.name != POLICY
        }
        return published | self.settings.attach

    def launched(self) -> list[GymEntry]:
        played_here = {name for name, server in self._servers.items() if name != server}
        referred = {entry.refers_to(field) for entry in self.config.entries.values() for field in entry.fields}
        skipped = {POLICY, *self._attached(), *(played_here - referred)}
        return [entry for entry in self.config.entries.values() if entry.name not in skipped]

    def _check(self) -> None:
        problems = [] if self.environments else ["env.nemo_gym: the Gym config has no agent and no resources server"]
        for entry in self.launched():
            if entry.fields.get("host") not in (None, LOOPBACK, "localhost"):
                reason = (
                    "Gym's servers take no token, so they are launched on loopback only; `attach` uses a running one"
                )
                problems.append(f"env.nemo_gym.{entry.name}: its host is {entry.fields['host']}. {reason}")
            if (model := HostedModel.of(entry, self.settings)) and not model.is_served_by_gym:
                continue
            if (folder := self._installation.folder_of(entry)) is None:
                file = f"{entry.kind}/{entry.implementation}/{entry.fields['entrypoint']}"
                raise MissingFile(f"{entry.name} needs {file}, which is under no search root")
            self._installation.python_for(entry, folder)
        if problems:
            raise ConfigError(*problems)


def _in_gyms_layout(complaint: str) -> bool:
    """Whether a missing path could be one of the package's, so that a mere typo does not install it."""
    return any(
        f" {folder}/" in complaint
        for folder in (RESOURCES, AGENTS, "responses_api_models", "environments", "benchmarks")
    )
