"""From the `env.nemo_gym` mapping to each shard's own config. It reads no file and starts nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import combinations
from pathlib import PurePosixPath
from typing import Any, TypeAlias

from pydantic import ValidationError

from ramet.errors import Problem, ShardConfigError
from ramet.integrations.gym.settings import SHARDING_KEYS, ShardSettings, ShardsSettings
from ramet.runtime.yaml_files import merge
from ramet.settings import reason_of

STRICT_SPREAD, LOCAL = "STRICT_SPREAD", "LOCAL"
LOG_DIR = "nemo_gym_log_dir"

_PORTS = ("port_range_low", "port_range_high")
_NOT_OVERLAYS = (*SHARDING_KEYS, "effort_levels", "tokenizer_config")
_CODES = {
    "shards": "shards_not_list",
    "placement_strategy": "bad_placement",
    **{key: f"bad_{key}" for key in ("name", "config_paths", "replicas", "actor_cpus", "actor_gpus")},
    **dict.fromkeys(_PORTS, "bad_port_range"),
    **dict.fromkeys(("overrides", "common_overrides"), "not_mapping"),
}
"""For a value of the wrong form, by its key. The keys that are left hold lists of names."""

Owners: TypeAlias = dict[str, list[str | None]]
"""For each overlay, the shards that claim it. None stands for the common list."""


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


def problem(key: str, reason: str, code: str | None = None) -> Problem:
    return Problem(f"env.nemo_gym.{key}", reason, code)


def plan(config: Mapping[str, Any]) -> ClusterPlan | None:
    """None if the config is not sharded. Raises with all problems of form, or else with all those between shards."""
    if "shards" not in config:
        stray = [key for key in SHARDING_KEYS if config.get(key) is not None]
        if stray:
            raise ShardConfigError(
                *(problem(key, "has no effect without shards", "stray_sharding_key") for key in stray)
            )
        return None
    if config["shards"] is None and config.get("config_paths"):
        return None  # How a config that inherits shards turns them off.
    settings = _validated(config)
    shards, strategy = settings.shards or [], settings.placement_strategy or STRICT_SPREAD
    overlays = [key for key, value in config.items() if isinstance(value, dict) and key not in _NOT_OVERLAYS]
    owners = _owners(settings, shards, overlays)
    problems = [
        *_name_problems(shards),
        *_claim_problems(overlays, owners),
        *_placement_problems(shards, strategy),
        *_override_problems(settings, shards, owners),
    ]
    if problems:
        raise ShardConfigError(*problems)
    composed = [_composed(config, shard, owners) for shard in shards]
    return ClusterPlan(composed, strategy, settings.allowed_duplicate_entries or ())


def _validated(config: Mapping[str, Any]) -> ShardsSettings:
    shards, problems = config["shards"], []
    if not isinstance(shards, list) or not shards:
        reason = "should be a list of shards, or null beside config_paths"
        raise ShardConfigError(problem("shards", reason, "shards_not_list"))
    if config.get("config_paths") is not None:
        reason = "is ambiguous beside shards; move it into one, or set it to null"
        problems.append(problem("config_paths", reason, "top_level_config_paths"))
    try:
        settings = ShardsSettings.model_validate({key: config.get(key) for key in SHARDING_KEYS})
    except ValidationError as failure:
        problems += [_form_problem(error, shards) for error in failure.errors()]
    for index, shard in enumerate(shards):
        if isinstance(shard, dict):
            problems += _shard_problems(f"shards.{index}", shard)
    if problems:
        raise ShardConfigError(*dict.fromkeys(problems))
    return settings


def _form_problem(error: Any, shards: Sequence[Any]) -> Problem:
    match error["loc"]:
        case ("shards", index):
            return problem(f"shards.{index}", "is empty" if error["input"] is None else reason_of(error), "not_mapping")
        case ("shards", index, key, *_):
            reason, code = reason_of(error), _CODES.get(key, "bad_string_list")
            if not isinstance(key, str):
                code = "not_mapping"
            elif error["type"] == "extra_forbidden":
                (nearest,) = get_close_matches(key, ShardSettings.model_fields, 1, 0)
                reason = f"unknown key; did you mean {nearest}? Gym's keys belong under overrides"
                code = "unknown_shard_key"
            named = f" (shard {shards[index]['name']!r})" if "name" in shards[index] else ""
            return problem(f"shards.{index}.{key}", reason + named, code)
    key = error["loc"][0]
    return problem(key, reason_of(error), _CODES.get(key, "bad_string_list"))


def _shard_problems(key: str, shard: Mapping[str, Any]) -> Iterator[Problem]:
    if shard.get("config_paths") is None and not shard.get("environments"):
        yield problem(f"{key}.config_paths", "is required, unless the shard has environments", "bad_config_paths")
    low, high = map(shard.get, _PORTS)
    if (low is None) != (high is None):
        missing = _PORTS[low is not None]
        yield problem(f"{key}.{missing}", "is required with the range's other end", "half_port_range")
    elif type(low) is int and type(high) is int and low >= high:
        yield problem(f"{key}.{_PORTS[0]}", f"{low} to {high} is no rising range of ports", "bad_port_range")


def _name_problems(shards: Sequence[ShardSettings]) -> Iterator[Problem]:
    for name, count in Counter(shard.name for shard in shards).items():
        if count > 1:
            yield problem("shards", f"{count} shards are called {name!r}", "duplicate_shard_name")


def _owners(settings: ShardsSettings, shards: Sequence[ShardSettings], overlays: Sequence[str]) -> Owners:
    owners: Owners = {name: [None] for name in settings.common_inherited_overlays or ()}
    for shard in shards:
        for name in shard.inherited_overlays or ():
            owners.setdefault(name, []).append(shard.name)
    if len(shards) == 1:
        owners |= {name: [shards[0].name] for name in overlays if name not in owners}
    return owners


def _claim_problems(overlays: Sequence[str], owners: Owners) -> Iterator[Problem]:
    for name, claimants in owners.items():
        who = " and ".join("common_inherited_overlays" if each is None else f"the shard {each!r}" for each in claimants)
        if name not in overlays:
            yield problem("shards", f"{who} claims {name!r}, but the overlays are {overlays}", "unknown_overlay")
        elif len(claimants) > 1:
            yield problem(name, f"is claimed by {who}", "overlay_claimed_twice")
    advice = f"name it in a shard's inherited_overlays or in common_inherited_overlays (the overlays are {overlays})"
    for name in overlays:
        if name not in owners:
            yield problem(name, f"has no owner; {advice}", "overlay_unclaimed")


def _placement_problems(shards: Sequence[ShardSettings], strategy: str) -> Iterator[Problem]:
    if strategy in (STRICT_SPREAD, LOCAL):
        return
    why, ranges = f"since {strategy} may put instances on one node (LOCAL needs no ranges)", []
    for index, shard in enumerate(shards):
        if shard.replicas > 1:
            reason = f"the replicas of {shard.name!r} share a port range, so they need STRICT_SPREAD or LOCAL"
            yield problem(f"shards.{index}.replicas", reason, "replicas_need_strict_spread")
        if shard.port_range_low and shard.port_range_high:
            ranges.append((shard.port_range_low, shard.port_range_high, shard.name))
        else:
            yield problem(f"shards.{index}", f"{shard.name!r} needs a port range of its own, {why}", "ports_required")
    for (low, high, name), (other_low, other_high, other) in combinations(ranges, 2):
        if low <= other_high and other_low <= high:
            yield problem(
                "shards", f"the port ranges of {name!r} and {other!r} must not overlap, {why}", "ports_overlap"
            )


def _override_problems(settings: ShardsSettings, shards: Sequence[ShardSettings], owners: Owners) -> Iterator[Problem]:
    layers: list[tuple[str, str | None, Any]] = [("common_overrides", None, settings.common_overrides)]
    layers += [(f"shards.{index}.overrides", shard.name, shard.overrides) for index, shard in enumerate(shards)]
    for where, shard, values in layers:
        for key in values or ():
            if key == "config_paths":
                yield problem(f"{where}.{key}", "belongs directly in a shard", "config_paths_in_overrides")
            elif key in SHARDING_KEYS:
                yield problem(f"{where}.{key}", "belongs directly under env.nemo_gym", "stray_sharding_key")
            elif key in owners and not {None, shard} & set(owners[key]):
                reason = f"changes an overlay of the shard {owners[key][0]!r}"
                yield problem(f"{where}.{key}", reason, "override_not_owned")


def _composed(config: Mapping[str, Any], shard: ShardSettings, owners: Owners) -> ShardPlan:
    foreign = [name for name, (owner,) in owners.items() if owner not in (None, shard.name)]
    merged = {key: value for key, value in config.items() if key not in (*SHARDING_KEYS, *foreign)}
    merged = merge(merge(merged, config.get("common_overrides") or {}), shard.overrides or {})
    merged |= shard.model_dump(include={"config_paths", *_PORTS}, exclude_none=True)
    stated = {key: value for key, value in merged.items() if value is not None}
    return ShardPlan(shard.name, stated, shard.environments or (), shard.replicas, shard.actor_cpus, shard.actor_gpus)
