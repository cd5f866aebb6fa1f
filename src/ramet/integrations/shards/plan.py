"""From the `env.nemo_gym` mapping to each shard's own config. It reads no file and starts nothing."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from itertools import combinations
from pathlib import PurePosixPath
from typing import Any, TypeAlias

from ramet.errors import ShardConfigError
from ramet.runtime.yaml_files import merge

SHARDING_KEYS = (
    "shards",
    "common_inherited_overlays",
    "common_overrides",
    "allowed_duplicate_entries",
    "placement_strategy",
)
STRICT_SPREAD, *_, LOCAL = STRATEGIES = ("STRICT_SPREAD", "SPREAD", "PACK", "STRICT_PACK", "LOCAL")
LOG_DIR = "nemo_gym_log_dir"

_PORTS = ("port_range_low", "port_range_high")
_SHARD_KEYS = (
    *("name", "config_paths", "environments", "inherited_overlays", "overrides"),
    *("replicas", "actor_cpus", "actor_gpus", *_PORTS),
)
_NOT_OVERLAYS = (*SHARDING_KEYS, "effort_levels", "tokenizer_config")
_DEFAULT_CPUS = 8

Problem: TypeAlias = tuple[str, str, str]
"""A key under `env.nemo_gym`, what is wrong with it, and the code of that rule."""


@dataclass(frozen=True, slots=True)
class ShardPlan:
    """`environments` are Python and `verifiers` ones. `config` is what Gym's files are merged beneath."""

    name: str
    config: dict[str, Any]
    environments: Sequence[str]
    replicas: int
    cpus: float
    gpus: int

    @property
    def labels(self) -> list[str]:
        return labels_of(self.name, self.replicas)

    def config_of(self, label: str) -> dict[str, Any]:
        folder = self.config.get(LOG_DIR)
        return self.config | ({LOG_DIR: str(PurePosixPath(str(folder), label))} if folder else {})


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    shards: Sequence[ShardPlan]
    strategy: str
    allowed_duplicates: Sequence[str]


def labels_of(shard: str, replicas: int) -> list[str]:
    return [shard] if replicas == 1 else [f"{shard}/{index}" for index in range(replicas)]


def refusal(problems: Sequence[Problem]) -> ShardConfigError:
    return ShardConfigError(*(f"env.nemo_gym.{key}: {reason} [{code}]" for key, reason, code in problems))


def plan(config: Mapping[str, Any]) -> ClusterPlan | None:
    """None if the config is not sharded. Raises with all problems of form, or else with all those between shards."""
    if "shards" not in config:
        stray = [key for key in SHARDING_KEYS if config.get(key) is not None]
        if stray:
            raise refusal([(key, "has no effect without shards", "stray_sharding_key") for key in stray])
        return None
    if config["shards"] is None and config.get("config_paths"):
        return None  # How a config that inherits shards turns them off.
    if problems := list(_form(config)) or [*_names(config), *_claims(config), *_placement(config), *_overrides(config)]:
        raise refusal(problems)
    return ClusterPlan(
        [_composed(config, shard) for shard in config["shards"]],
        config.get("placement_strategy") or STRICT_SPREAD,
        config.get("allowed_duplicate_entries") or (),
    )


def _form(config: Mapping[str, Any]) -> Iterator[Problem]:
    if not isinstance(shards := config["shards"], list) or not shards:
        yield "shards", "should be a list of shards, or null beside config_paths", "shards_not_list"
        return
    if config.get("config_paths") is not None:
        reason = "is ambiguous beside shards; move it into one, or set it to null"
        yield "config_paths", reason, "top_level_config_paths"
    yield from _mapping(config.get("common_overrides"), "common_overrides")
    for key in ("common_inherited_overlays", "allowed_duplicate_entries"):
        yield from _name_list(config.get(key), key)
    if (strategy := config.get("placement_strategy")) is not None and strategy not in STRATEGIES:
        yield "placement_strategy", f"should be one of {', '.join(STRATEGIES)}, not {strategy!r}", "bad_placement"
    for index, shard in enumerate(shards):
        if shard is None:
            yield f"shards.{index}", "is empty", "not_mapping"
        elif wrong := list(_mapping(shard, f"shards.{index}")):
            yield from wrong
        else:
            name = f" (shard {shard['name']!r})" if "name" in shard else ""
            yield from ((f"shards.{index}.{key}", reason + name, code) for key, reason, code in _shard_form(shard))


def _shard_form(shard: Mapping[str, Any]) -> Iterator[Problem]:
    for key in (key for key in shard if key not in _SHARD_KEYS):
        (nearest,) = get_close_matches(key, _SHARD_KEYS, 1, 0)
        yield key, f"unknown key; did you mean {nearest}? Gym's keys belong under overrides", "unknown_shard_key"
    if not isinstance(name := shard.get("name"), str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        yield "name", "should be a letter or digit, and then any of those and _ . -", "bad_name"
    paths = shard.get("config_paths")
    if not (_are_names(paths) and paths) and not (paths is None and shard.get("environments")):
        yield "config_paths", "should be a list of Gym's files, unless the shard has environments", "bad_config_paths"
    for key, least, code in (("replicas", 1, "bad_replicas"), ("actor_gpus", 0, "bad_actor_gpus")):
        if type(value := shard.get(key, least)) is not int or value < least:
            yield key, f"should be a whole number from {least}, not {value!r}", code
    low, high = map(shard.get, _PORTS)
    if (low is None) != (high is None):
        yield _PORTS[low is not None], "is required with the range's other end", "half_port_range"
    elif low is not None and not (type(low) is int and type(high) is int and 1 <= low < high <= 65535):
        yield _PORTS[0], f"{low!r} to {high!r} is no rising range of ports within 1 to 65535", "bad_port_range"
    if type(cpus := shard.get("actor_cpus", _DEFAULT_CPUS)) not in (int, float) or not 0 < cpus < math.inf:
        yield "actor_cpus", f"should be a number above 0, not {cpus!r}", "bad_actor_cpus"
    for key in ("inherited_overlays", "environments"):
        yield from _name_list(shard.get(key), key)
    yield from _mapping(shard.get("overrides"), "overrides")


def _mapping(value: Any, key: str) -> Iterator[Problem]:
    if value is not None and not (isinstance(value, dict) and all(isinstance(name, str) for name in value)):
        yield key, f"should be a mapping with text as its keys, not {value!r:.60}", "not_mapping"


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) and name for name in value)


def _name_list(value: Any, key: str) -> Iterator[Problem]:
    if value is not None and not (_are_names(value) and len(set(value)) == len(value)):
        yield key, f"should be a list of distinct names, not {value!r:.60}", "bad_string_list"


def _names(config: Mapping[str, Any]) -> Iterator[Problem]:
    for name, count in Counter(shard["name"] for shard in config["shards"]).items():
        if count > 1:
            yield "shards", f"{count} shards are called {name!r}", "duplicate_shard_name"


def _overlays(config: Mapping[str, Any]) -> list[str]:
    return [key for key, value in config.items() if isinstance(value, dict) and key not in _NOT_OVERLAYS]


def _owners(config: Mapping[str, Any]) -> dict[str, list[str | None]]:
    """For each claimed name, the shards that claim it. None is the common list."""
    owners: dict[str, list[str | None]] = {name: [None] for name in config.get("common_inherited_overlays") or ()}
    for shard in config["shards"]:
        for name in shard.get("inherited_overlays") or ():
            owners.setdefault(name, []).append(shard["name"])
    if len(config["shards"]) == 1:
        owners |= {name: [config["shards"][0]["name"]] for name in _overlays(config) if name not in owners}
    return owners


def _claims(config: Mapping[str, Any]) -> Iterator[Problem]:
    overlays, owners = _overlays(config), _owners(config)
    for name, claimants in owners.items():
        who = " and ".join("common_inherited_overlays" if each is None else f"the shard {each!r}" for each in claimants)
        if name not in overlays:
            yield "shards", f"{who} claims {name!r}, but the overlays are {overlays}", "unknown_overlay"
        elif len(claimants) > 1:
            yield name, f"is claimed by {who}", "overlay_claimed_twice"
    for name in (name for name in overlays if name not in owners):
        advice = (
            f"name it in a shard's inherited_overlays or in common_inherited_overlays (the overlays are {overlays})"
        )
        yield name, f"has no owner; {advice}", "overlay_unclaimed"


def _placement(config: Mapping[str, Any]) -> Iterator[Problem]:
    strategy = config.get("placement_strategy") or STRICT_SPREAD
    if strategy in (STRICT_SPREAD, LOCAL):
        return
    shards, why = config["shards"], f"since {strategy} may put instances on one node (LOCAL needs no ranges)"
    for index, shard in enumerate(shards):
        if shard.get("replicas", 1) > 1:
            reason = f"the replicas of {shard['name']!r} share a port range, so they need STRICT_SPREAD or LOCAL"
            yield f"shards.{index}.replicas", reason, "replicas_need_strict_spread"
        if shard.get(_PORTS[0]) is None:
            yield f"shards.{index}", f"{shard['name']!r} needs a port range of its own, {why}", "ports_required"
    for a, b in combinations([shard for shard in shards if shard.get(_PORTS[0])], 2):
        if a[_PORTS[0]] <= b[_PORTS[1]] and b[_PORTS[0]] <= a[_PORTS[1]]:
            reason = f"the port ranges of {a['name']!r} and {b['name']!r} must not overlap, {why}"
            yield "shards", reason, "ports_overlap"


def _overrides(config: Mapping[str, Any]) -> Iterator[Problem]:
    owners = _owners(config)
    layers = [("common_overrides", None, config.get("common_overrides"))]
    layers += [
        (f"shards.{n}.overrides", each["name"], each.get("overrides")) for n, each in enumerate(config["shards"])
    ]
    for where, shard, values in layers:
        for key in values or ():
            if key == "config_paths":
                yield f"{where}.{key}", "belongs directly in a shard", "config_paths_in_overrides"
            elif key in SHARDING_KEYS:
                yield f"{where}.{key}", "belongs directly under env.nemo_gym", "stray_sharding_key"
            elif key in owners and not {None, shard} & set(owners[key]):
                yield f"{where}.{key}", f"changes an overlay of the shard {owners[key][0]!r}", "override_not_owned"


def _composed(config: Mapping[str, Any], shard: Mapping[str, Any]) -> ShardPlan:
    foreign = [name for name, (owner,) in _owners(config).items() if owner not in (None, shard["name"])]
    base = {key: value for key, value in config.items() if key not in (*SHARDING_KEYS, *foreign)}
    merged = reduce(merge, [config.get("common_overrides") or {}, shard.get("overrides") or {}], base)
    merged |= {key: shard[key] for key in ("config_paths", *_PORTS) if shard.get(key) is not None}
    return ShardPlan(
        shard["name"],
        {key: value for key, value in merged.items() if value is not None},
        shard.get("environments") or (),
        shard.get("replicas", 1),
        shard.get("actor_cpus", _DEFAULT_CPUS),
        shard.get("actor_gpus", 0),
    )
