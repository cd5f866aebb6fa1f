"""The entries of a composed Gym config, resolved and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ramet.errors import ConfigError, Problem
from ramet.integrations.gym.compose import Tree
from ramet.integrations.gym.settings import KEY
from ramet.runtime.yaml_files import explain
from ramet.settings import Conflicts

RESOURCES, AGENTS, MODELS, RELAYS = KINDS = (
    "resources_servers",
    "responses_api_agents",
    "responses_api_models",
    "environment_servers",
)
POLICY = "policy_model"

DOMAINS = (
    *("math", "coding", "agent", "knowledge", "instruction_following", "long_context", "safety", "games"),
    *("translation", "e2e", "rlhf", "other"),
)
_DATASET_TYPES = ("train", "validation", "example", "benchmark")


@dataclass(frozen=True, slots=True)
class GymEntry:
    name: str
    kind: str
    implementation: str
    fields: dict[str, Any]

    def refers_to(self, field: str) -> str | None:
        reference = self.fields.get(field)
        return reference.get("name") if isinstance(reference, dict) else None

    def as_tree(self, **fields: Any) -> Tree:
        return {self.name: {self.kind: {self.implementation: fields}}}


@dataclass(frozen=True, slots=True)
class GymConfig:
    entries: dict[str, GymEntry]
    variables: Tree
    """The other top-level keys, but for those that cannot be resolved: only an entry that uses one is then wrong."""

    def of_kind(self, *kinds: str) -> list[GymEntry]:
        return [entry for entry in self.entries.values() if entry.kind in kinds]


def resolved(tree: Tree, policy_url: str) -> GymConfig:
    """Whatever the config says of `policy_model`, it is Ramet's gateway. Raises with all problems at once."""
    policy = {"policy_base_url": f"{policy_url}/v1", "policy_api_key": "unused", "policy_model_name": "policy"}
    root = OmegaConf.create(tree | policy)
    entries = {POLICY: GymEntry(POLICY, MODELS, "vllm_model", {"entrypoint": "app.py"})}
    variables: Tree = {}
    problems: list[tuple[str, str]] = []
    tree = _with_agent_template(tree) | policy
    root.update({name: node for name, node in tree.items() if kinds_of(node)})
    for name, node in tree.items():
        unresolved: list[tuple[str, str]] = []
        value, kinds = _resolve(node, root, name, name, unresolved), kinds_of(node)
        if name == POLICY or kinds == [RELAYS]:
            continue
        if not kinds:
            variables |= {} if unresolved else {name: value}
        elif len(kinds) > 1 or not isinstance(value[kinds[0]], dict) or len(value[kinds[0]]) != 1:
            problems.append((name, "an entry holds exactly one implementation, of one kind"))
        else:
            ((implementation, fields),) = value[kinds[0]].items()
            entries[name] = GymEntry(name, kinds[0], implementation, fields if isinstance(fields, dict) else {})
            problems += unresolved
    problems += [problem for entry in entries.values() for problem in _problems(entry, entries)]
    if problems:
        raise ConfigError(*(Problem(f"{KEY}.{key}", reason) for key, reason in problems))
    return GymConfig(entries, variables)


def kinds_of(node: Any) -> list[str]:
    return [key for key in node if key in KINDS] if isinstance(node, dict) else []


def _resolve(raw: Any, parent: Any, key: Any, path: str, problems: list[tuple[str, str]]) -> Any:
    try:
        if isinstance(raw, dict):
            return {name: _resolve(item, parent[key], name, f"{path}.{name}", problems) for name, item in raw.items()}
        if isinstance(raw, list):
            return [_resolve(item, parent[key], n, f"{path}.{n}", problems) for n, item in enumerate(raw)]
        value = parent[key]
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        problems.append((path, "needs a value" if raw == "???" else explain(error).partition(": ")[2]))
        return None


def _with_agent_template(tree: Tree) -> Tree:
    """An agent whose resources server is left open takes the place of each other agent, which keeps its name."""
    agents = {
        name: next(iter(node[AGENTS].items()))
        for name, node in tree.items()
        if kinds_of(node) == [AGENTS] and isinstance(node[AGENTS], dict) and len(node[AGENTS]) == 1
    }
    servers = {name: (fields or {}).get("resources_server") for name, (_, fields) in agents.items()}
    bound = [name for name, server in servers.items() if isinstance(server, dict) and server.get("name") != "???"]
    templates = [name for name, server in servers.items() if isinstance(server, dict) and name not in bound]
    if len(templates) != 1 or not bound:
        return tree
    implementation, shared = agents[templates[0]]
    kept = ("resources_server", "model_server", "datasets")
    own = {name: {key: value for key, value in agents[name][1].items() if key in kept} for name in bound}
    replaced = {name: {AGENTS: {implementation: shared | fields}} for name, fields in own.items()}
    return {name: node for name, node in tree.items() if name != templates[0]} | replaced


def _problems(entry: GymEntry, entries: Mapping[str, GymEntry]) -> Conflicts:
    path = f"{entry.name}.{entry.kind}.{entry.implementation}"
    if not isinstance(entry.fields.get("entrypoint"), str):
        yield f"{path}.entrypoint", "is required"
    if entry.kind == RESOURCES and entry.fields.get("domain") not in DOMAINS:
        yield f"{path}.domain", f"should be one of {', '.join(DOMAINS)}, not {entry.fields.get('domain')!r}"
    if not isinstance(entry.fields.get("port"), int | None):
        yield f"{path}.port", "should be a whole number"
    for field, value in entry.fields.items():
        if isinstance(value, dict) and value.get("type") in KINDS and value.get("name") is not None:
            names = [other.name for other in entries.values() if other.kind == value["type"]]
            if value["name"] not in names:
                nearest = "".join(f"; the nearest is {n!r}" for n in get_close_matches(str(value["name"]), names, 1, 0))
                yield f"{path}.{field}", f"no entry of {value['type']} is called {value['name']!r}{nearest}"
    for index, dataset in enumerate(entry.fields.get("datasets") or ()):
        sound = isinstance(dataset, dict) and dataset.get("type") in _DATASET_TYPES and "jsonl_fpath" in dataset
        repeats = dataset.get("num_repeats", 1) if sound else None
        if not isinstance(repeats, int) or repeats < 1:
            yield f"{path}.datasets.{index}", f"needs a jsonl_fpath, a type of {_DATASET_TYPES} and num_repeats above 0"
