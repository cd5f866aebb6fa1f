"""Everything under `env.nemo_gym`: an environment for each agent, their datasets, and the servers behind them."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self

import yaml

from ramet.data.settings import SourceSettings
from ramet.envs.route_settings import RouteSettings
from ramet.envs.runner import Runner
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, Problem, RequestFailed
from ramet.gateway.services import DEFAULT_CONCURRENCY, Services
from ramet.integrations.gym.agent import GymAgent, UnrecordedCallers
from ramet.integrations.gym.compose import MissingFile, Tree, compose
from ramet.integrations.gym.entries import AGENTS, MODELS, POLICY, RELAYS, RESOURCES, GymEntry, kinds_of, resolved
from ramet.integrations.gym.launching import Installation, launcher_for, log_dir_of
from ramet.integrations.gym.models import HostedModel
from ramet.integrations.gym.resources import GymResources
from ramet.integrations.gym.settings import KEY, SHARDING_KEYS, GymSettings, unused_keys
from ramet.providers.base import Dataset, ProvidedEnvironment, Provider
from ramet.redaction import secrets_in
from ramet.runtime.http.client import Client, within_file_limit
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.servers.launcher import Launcher
from ramet.runtime.servers.supervisor import ServerSpec
from ramet.runtime.yaml_files import merge
from ramet.settings import unanchored

_GYMS_FOLDERS = (RESOURCES, AGENTS, MODELS, "environments", "benchmarks")


class BrokenConfig(ConfigError):
    """`entries` has the kinds of each entry, so that what lies between shards can still be checked."""

    def __init__(self, tree: Tree, *problems: Problem) -> None:
        super().__init__(*problems)
        self.entries = {name: kinds_of(node) for name, node in tree.items() if kinds_of(node) not in ([], [RELAYS])}


class GymProvider(Provider):
    """Each agent is an environment. A resources server that no agent uses is an environment itself."""

    def __init__(
        self, settings: GymSettings, installation: Installation, tree: Tree, unrecorded: UnrecordedCallers
    ) -> None:
        self.settings = settings
        self._unrecorded = unrecorded
        self.config = resolved(tree, f"http://{LOOPBACK}")
        self.environments: dict[str, ProvidedEnvironment] = {}
        self.server_kinds = {name: entry.kind for name, entry in self.config.entries.items()}
        self.unrecorded_caller = unrecorded.caller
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
                tree = await _read_tree(settings, installation)
                provider = cls(settings, installation, tree, UnrecordedCallers())
                provider._check()
                return provider
            except MissingFile as error:
                # A path outside Gym's layout is a typo, which should not install the package.
                if not installation.has_gym and error.file.partition("/")[0] in _GYMS_FOLDERS:
                    await installation.install()
                    continue
                roots = ", ".join(map(str, installation.roots))
                raise BrokenConfig(tree, Problem(KEY, f"{error} ({roots})")) from error
            except ConfigError as error:
                raise BrokenConfig(tree, *error.problems) from error

    def copy(self, settings: GymSettings, unrecorded: UnrecordedCallers) -> Self:
        """The same environments, for other servers."""
        return type(self)(settings, self._installation, self._tree, unrecorded)

    @property
    def gpus(self) -> int:
        models = [HostedModel.of(entry, self.settings) for entry in self.launched()]
        return sum(model.count * model.gpus_each for model in models if model)

    def secrets(self) -> set[str]:
        return secrets_in([self.config.variables, *(entry.fields for entry in self.config.entries.values())])

    def unused(self) -> dict[str, Problem]:
        """The problem with each of the user's keys that nothing here reads."""
        given = (self.settings.model_extra or {}).keys() & self.config.variables.keys()
        return unused_keys(given, repr(self._tree), self.config.entries) | {
            f"attach.{name}": Problem(f"{KEY}.attach.{name}", f"the Gym config has only {list(self.config.entries)}")
            for name in self.settings.attach.keys() - self.config.entries.keys()
        }

    def datasets(self, source: SourceSettings, split: str) -> list[Dataset]:
        """Those of the type, or else with the name, that the source has as `gym`."""
        if source.gym is None:
            return []
        chosen = [pair for pair in self._declared() if pair[1]["type"] == source.gym]
        chosen = chosen or [pair for pair in self._declared() if pair[1].get("name") == source.gym]
        if source.gym == "example":  # Gym also files as examples some large sets that it does not ship.
            chosen = [pair for pair in chosen if self._installation.find(pair[1]["jsonl_fpath"])] or chosen
        return [self._dataset(source, entry, declared) for entry, declared in chosen]

    def _dataset(self, source: SourceSettings, entry: GymEntry, declared: dict[str, Any]) -> Dataset:
        path, name = self._installation.find(declared["jsonl_fpath"]), self.aliases.get(entry.name, entry.name)
        if path is None:
            origin = declared.get("source") or declared.get("huggingface_identifier") or declared.get("prepare_script")
            hint = f". Gym's own commands get it from {origin}" if origin else ""
            raise ConfigError(f"the dataset {declared['jsonl_fpath']} of {entry.name} is under no search root{hint}")
        if name not in self.environments:
            raise ConfigError(f"several agents use {entry.name}, so declare its dataset on one of them")
        as_file = source.model_copy(update={"gym": None, "path": path, "env": source.env or name})
        return Dataset(as_file, declared.get("num_repeats", 1))

    def dataset_names(self) -> set[str]:
        return {str(each.get(key)) for _, each in self._declared() for key in ("type", "name")}

    def _declared(self) -> list[tuple[GymEntry, dict[str, Any]]]:
        return [(entry, each) for entry in self.config.entries.values() for each in entry.fields.get("datasets") or ()]

    def servers(self, gateway_url: str) -> Sequence[ServerSpec]:
        config = resolved(self._tree, gateway_url)
        known = self._attached() | {POLICY: gateway_url}
        servers: list[ServerSpec] = []
        for entry in (config.entries[each.name] for each in self.launched()):
            model = HostedModel.of(entry, self.settings)
            servers += model.servers() if model else ()
            if model is None or model.is_served_by_gym:
                servers.append(self._installation.server(entry, config, known, model))
        return servers

    def configure(self, launcher: Launcher) -> Launcher:
        """Gym's keys for ports, venvs and logs hold for every server of the run."""
        variables = self.config.variables
        return launcher_for(variables, log_dir_of(variables, launcher.log_dir), launcher.fleet)

    async def connect(self, services: Services) -> None:
        urls = dict(services.urls) | self._attached()
        for name, server in self._servers.items():
            runner = self.environments[name].runner
            if server not in self._clients:
                self._clients[server] = Client(
                    urls[server],
                    f"the server {server}",
                    token=None if server in self._attached() else services.token,
                    connections=None if isinstance(runner, GymAgent) else self._concurrency,
                    timeout_s=None,
                )
                await self._clients[server].require()
            assert isinstance(runner, GymAgent | GymResources)
            runner.client, runner.fleet = self._clients[server], services.fleet
            if isinstance(runner, GymAgent):
                runner.gateway = services.gateway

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
        runner: Runner
        if server and (entry.kind == RESOURCES or played_here):
            reward = float(fields.get("skip_verification_reward") or 0) if fields.get("skip_verification") else None
            runner = GymResources(self._concurrency, reward, self._unrecorded.serving_for, verifies_groups=in_groups)
        else:
            runner, server = GymAgent(self._unrecorded, self._agent_slots, verifies_groups=in_groups), entry.name
        limits = (simple and entry.fields.get("max_steps"), own["max_rollout_turns"])
        own["max_rollout_turns"] = min(filter(None, limits), default=None)
        self.environments[entry.name] = ProvidedEnvironment(KEY, RouteSettings(**own), runner, runner)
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
        problems = [] if self.environments else [Problem(KEY, "the Gym config has no agent and no resources server")]
        for entry in self.launched():
            host = entry.fields.get("host")
            if host not in (None, LOOPBACK, "localhost"):
                why = "Gym's servers take no token, so they are launched on loopback only; `attach` uses a running one"
                problems.append(Problem(f"{KEY}.{entry.name}", f"its host is {host}. {why}"))
            model = HostedModel.of(entry, self.settings)
            if model and not model.is_served_by_gym:
                continue
            folder = self._installation.folder_of(entry)
            if folder is None:
                file = f"{entry.kind}/{entry.implementation}/{entry.fields['entrypoint']}"
                raise MissingFile(f"{entry.name} needs", file)
            self._installation.python_for(entry, folder)
        if problems:
            raise ConfigError(*problems)


class AttachedProvider(Provider):
    """A section of `env` with a `url`, which is that of a running resources server."""

    def __init__(self, name: str, settings: EnvironmentSettings) -> None:
        concurrency = settings.max_concurrency or DEFAULT_CONCURRENCY
        self._client = Client(
            str(settings.url), f"the server {name}", token=settings.api_key, connections=concurrency, timeout_s=None
        )
        runner = GymResources(concurrency)
        runner.client = self._client
        self.environments = {name: ProvidedEnvironment(f"env.{name}", settings, runner, runner)}

    async def connect(self, services: Services) -> None:
        await self._client.require()

    async def close(self) -> None:
        await self._client.close()


async def _read_tree(settings: GymSettings, installation: Installation) -> Tree:
    """From files under the search roots, or from a running head server."""
    extra = settings.model_extra or {}
    overrides = {key: unanchored(value) for key, value in extra.items() if key not in SHARDING_KEYS}
    if settings.head_url is None:
        return compose(settings.config_paths or [], overrides, installation.find)
    head = Client(settings.head_url, "the head server", timeout_s=10)
    try:
        published = yaml.safe_load((await head.get("/global_config_dict_yaml")).json())
        return compose([], merge(dict(published), overrides), lambda _: None)
    except (RequestFailed, yaml.YAMLError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError.at(f"{KEY}.head_url", f"it gave no Gym config: {error}") from error
    finally:
        await head.close()
