"""Composes each shard's Gym config, and finds all that is wrong between the shards. It starts nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, Problem, Problems
from ramet.integrations.gym.entries import POLICY
from ramet.integrations.gym.provider import BrokenConfig, GymProvider
from ramet.integrations.gym.settings import KEY, RUN_KEYS, GymSettings, unused_keys
from ramet.integrations.shards.plan import LOCAL, STRICT_SPREAD, ClusterPlan, ShardPlan, problem
from ramet.integrations.shards.routing import ENVIRONMENT, check_entries, route_map
from ramet.runtime.placement import Slot

_SHARED_KEYS = [name for name in GymSettings.model_fields if name not in RUN_KEYS]


@dataclass(slots=True)
class Shard:
    """`entries` has each one's kinds, even if the shard's Gym config is wrong. `gym` is never connected."""

    plan: ShardPlan
    entries: dict[str, list[str]]
    gym: GymProvider | None = None

    @property
    def slot(self) -> Slot:
        return Slot(self.plan.cpus, self.plan.gpus + (self.gym.gpus if self.gym else 0))


@dataclass(frozen=True, slots=True)
class Shards:
    settings: GymSettings
    strategy: str
    shards: list[Shard]
    routes: dict[str, str]
    """From every name that a row may use to its shard."""


async def load_shards(
    settings: GymSettings,
    plan: ClusterPlan,
    python: Mapping[str, EnvironmentSettings],
    verifiers: Collection[str],
    problems: Problems,
) -> Shards:
    shards = [await _load(settings, each, problems) for each in plan.shards]
    entries = {shard.plan.name: shard.entries for shard in shards}
    with problems.collected():
        check_entries(entries, [POLICY, *plan.allowed_duplicates])
    if all(shard.gym or "config_paths" not in shard.plan.config for shard in shards):
        problems += _unused(shards, settings)
    if not any("config_paths" in each.config for each in plan.shards):
        problems += [
            problem(*each) for each in settings.without_effect("unless a shard has config_paths", *_SHARED_KEYS)
        ]
    if plan.strategy != STRICT_SPREAD:
        problems += _port_clashes(shards)
    for index, shard in enumerate(shards):
        problems += _unservable(f"shards.{index}.environments", shard.plan, python, verifiers)
        if plan.strategy != LOCAL and shard.slot.gpus > settings.ray_num_gpus_per_node:
            needs = f"an instance of {shard.plan.name!r} needs {shard.slot.gpus} GPUs"
            limit = f"ray_num_gpus_per_node is {settings.ray_num_gpus_per_node}; use replicas to span nodes"
            problems.append(problem(f"shards.{index}", f"{needs}, but {limit}"))
    return Shards(settings, plan.strategy, shards, route_map(entries))


async def _load(settings: GymSettings, plan: ShardPlan, problems: Problems) -> Shard:
    shard = Shard(plan, {name: [ENVIRONMENT] for name in plan.environments})
    if "config_paths" not in plan.config:
        return shard
    shared = {name: getattr(settings, name) for name in _SHARED_KEYS}
    try:
        for key in RUN_KEYS:
            if key in plan.config:
                raise ConfigError(f"{key} holds for all shards, so it belongs directly under {KEY}")
        shard.gym = await GymProvider.load(GymSettings.model_validate(shared | plan.config))
        shard.entries |= {name: [kind] for name, kind in shard.gym.server_kinds.items()}
        found = [problem(*each) for each in shard.gym.settings.conflicts()]
    except ValidationError as error:
        found = [problem(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()]
    except ConfigError as error:
        shard.entries |= error.entries if isinstance(error, BrokenConfig) else {}
        found = list(error.problems)
    problems += [Problem(each.key or KEY, f"{each.reason} (in the shard {plan.name!r})") for each in found]
    return shard


def _unservable(
    key: str, plan: ShardPlan, python: Mapping[str, EnvironmentSettings], verifiers: Collection[str]
) -> Iterator[Problem]:
    for name in plan.environments:
        own = python.get(name)
        if own is None and name not in verifiers:
            yield problem(key, f"there is no {name!r}; the config has {[*python, *verifiers]}", "unknown_route")
        elif own is not None and (own.agent or own.url or own.openenv or own.is_weighted or not own.gives_reward):
            yield problem(key, f"{name!r} has no server to run, as only a reward or a type has")


def _port_clashes(shards: list[Shard]) -> Iterator[Problem]:
    users: defaultdict[int | None, list[str]] = defaultdict(list)
    for shard in shards:
        if shard.gym:
            for entry in shard.gym.launched():
                users[entry.fields.get("port")] += [f"{entry.name} of {label}" for label in shard.plan.labels]
    for port, names in users.items():
        if port is not None and len(names) > 1:
            reason = f"{' and '.join(names)} may share a node, and all have the port {port}"
            yield problem("shards", reason, "ports_overlap")


def _unused(shards: list[Shard], settings: GymSettings) -> list[Problem]:
    """A key that several shards are given is wrong only if none of them uses it."""
    unused: dict[str, Problem] = {}
    used: set[str] = set()
    for shard in shards:
        given = set(shard.plan.config)
        if shard.gym:
            given |= {f"attach.{name}" for name in settings.attach}
        found = shard.gym.unused() if shard.gym else _unused_without_gym(shard.plan)
        unused |= found
        used |= given - found.keys()
    return [each for key, each in unused.items() if key not in used]


def _unused_without_gym(plan: ShardPlan) -> dict[str, Problem]:
    reason = f"has no effect on {plan.name!r}, which has no config_paths; its environments have settings of their own"
    own = {key: problem(key, reason) for key in plan.config if key in GymSettings.model_fields}
    return unused_keys(plan.config, "", ()) | own
