"""Opens the shards of a config, and finds all that is wrong between them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import ValidationError

from ramet.config.schema import Config
from ramet.errors import ConfigError
from ramet.integrations.gym.entries import POLICY
from ramet.integrations.gym.family import BrokenConfig, GymFamily
from ramet.integrations.gym.keys import unused_keys
from ramet.integrations.gym.settings import RUN_KEYS, GymSettings
from ramet.integrations.shards.plan import LOCAL, STRICT_SPREAD, ClusterPlan, ShardPlan
from ramet.integrations.shards.routing import ENVIRONMENT, check_entries, route_map
from ramet.runtime.placement import Slot

_SHARED_KEYS = [name for name in GymSettings.model_fields if name not in RUN_KEYS]


@dataclass(slots=True)
class Shard:
    """`entries` has each one's kinds, also if the shard's Gym config is wrong. `gym` is never connected."""

    plan: ShardPlan
    entries: dict[str, list[str]]
    gym: GymFamily | None = None

    @property
    def slot(self) -> Slot:
        return Slot(self.plan.cpus, self.plan.gpus + (self.gym.gpus if self.gym else 0))


@dataclass(slots=True)
class Shards:
    settings: GymSettings
    plan: ClusterPlan
    shards: list[Shard]
    routes: dict[str, str]
    """From every name that a row may use to its shard."""


async def open_shards(config: Config, plan: ClusterPlan, problems: list[str]) -> Shards:
    """Composes each shard's Gym config, and starts nothing."""
    settings = config.env.nemo_gym
    assert settings is not None
    shards = [await _open(settings, each, problems) for each in plan.shards]
    entries = {shard.plan.name: shard.entries for shard in shards}
    opened = Shards(settings, plan, shards, route_map(entries))
    try:
        check_entries(entries, [POLICY, *plan.allowed_duplicates])
    except ConfigError as error:
        problems += error.problems
    if all(shard.gym or "config_paths" not in shard.plan.config for shard in opened.shards):
        problems += _unused(opened)
    if not any("config_paths" in each.config for each in plan.shards):
        of_gym = settings.without_effect("unless a shard has config_paths", *_SHARED_KEYS)
        problems += [f"env.nemo_gym.{key}: {reason}" for key, reason in of_gym]
    if plan.strategy != STRICT_SPREAD:
        problems += _port_clashes(opened)
    for index, shard in enumerate(shards):
        problems += [f"env.nemo_gym.shards.{index}.environments: {each}" for each in _unservable(shard.plan, config)]
        if plan.strategy != LOCAL and (gpus := shard.slot.gpus) > settings.ray_num_gpus_per_node:
            needs = f"an instance of {shard.plan.name!r} needs {gpus} GPUs"
            limit = f"ray_num_gpus_per_node is {settings.ray_num_gpus_per_node}; use replicas to span nodes"
            problems.append(f"env.nemo_gym.shards.{index}: {needs}, but {limit}")
    return opened


async def _open(settings: GymSettings, plan: ShardPlan, problems: list[str]) -> Shard:
    shard = Shard(plan, {name: [ENVIRONMENT] for name in plan.environments})
    if "config_paths" not in plan.config:
        return shard
    shared = {name: getattr(settings, name) for name in _SHARED_KEYS}
    try:
        if misplaced := [key for key in RUN_KEYS if key in plan.config]:
            raise ConfigError(f"{misplaced[0]} holds for all shards, so it belongs directly under env.nemo_gym")
        shard.gym = await GymFamily.load(GymSettings.model_validate(shared | plan.config))
        shard.entries |= {name: [entry.kind] for name, entry in shard.gym.config.entries.items()}
        found = [f"env.nemo_gym.{key}: {reason}" for key, reason in shard.gym.settings.conflicts()]
    except ValidationError as error:
        found = [f"env.nemo_gym.{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    except ConfigError as error:
        shard.entries |= error.entries if isinstance(error, BrokenConfig) else {}
        found = [each if each.startswith("env.nemo_gym") else f"env.nemo_gym: {each}" for each in error.problems]
    problems += [f"{each} (in the shard {plan.name!r})" for each in found]
    return shard


def _unservable(plan: ShardPlan, config: Config) -> Iterator[str]:
    for name in plan.environments:
        own = config.env.named.get(name)
        if own is None and name not in config.env.vf:
            yield f"there is no {name!r}; the config has {[*config.env.named, *config.env.vf]} [unknown_route]"
        elif own is not None and (own.agent or own.url or not own.gives_reward):
            yield f"{name!r} has no server to run, as only a reward or a type has"


def _port_clashes(opened: Shards) -> Iterator[str]:
    users: defaultdict[int, list[str]] = defaultdict(list)
    for shard in opened.shards:
        for entry in shard.gym.launched() if shard.gym else ():
            if (port := entry.fields.get("port")) is not None:
                users[port] += [f"{entry.name} of {label}" for label in shard.plan.labels]
    for port, names in users.items():
        if len(names) > 1:
            reason = f"{' and '.join(names)} may share a node, and all have the port {port}"
            yield f"env.nemo_gym.shards: {reason} [ports_overlap]"


def _unused(opened: Shards) -> list[str]:
    """A key that several shards are given is wrong only if none of them uses it."""
    unused = [shard.gym.unused() if shard.gym else _unused_without_gym(shard.plan) for shard in opened.shards]
    given = [
        [*shard.plan.config, *(f"attach.{name}" for name in opened.settings.attach if shard.gym)]
        for shard in opened.shards
    ]
    used = {key for keys, found in zip(given, unused, strict=True) for key in keys if key not in found}
    return list({key: problem for found in unused for key, problem in found.items() if key not in used}.values())


def _unused_without_gym(plan: ShardPlan) -> dict[str, str]:
    reason = f"has no effect on {plan.name!r}, which has no config_paths; its environments have settings of their own"
    own = {key: f"env.nemo_gym.{key}: {reason}" for key in plan.config if key in GymSettings.model_fields}
    return unused_keys(plan.config, "", ()) | own
