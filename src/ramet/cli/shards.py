"""Opens the shards of a config, finding all that is wrong between them, and starts their instances."""

import logging
import os
import secrets
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ramet.config.schema import Config
from ramet.envs.gym.agent import Strangers
from ramet.envs.gym.entries import POLICY
from ramet.envs.gym.family import BrokenConfig, GymFamily, unused_keys
from ramet.envs.gym.launching import log_dir_of
from ramet.envs.gym.settings import RUN_KEYS, GymSettings
from ramet.envs.route_settings import RouteSettings
from ramet.envs.services import DEFAULT_CONCURRENCY, Services
from ramet.envs.shards.cluster import Cluster
from ramet.envs.shards.instance import Blueprint
from ramet.envs.shards.parts import Contents, Parts
from ramet.envs.shards.plan import LOCAL, STRICT_SPREAD, Plan, ShardPlan
from ramet.envs.shards.routing import ENVIRONMENT, route_map, routes_in
from ramet.envs.vf.package import Member
from ramet.errors import ConfigError, ShardSetupError
from ramet.fleet.launcher import Fleet, log_file
from ramet.fleet.placement import LocalPlacement, Placement, RayRequest, Slot, on_ray
from ramet.fleet.process import Output
from ramet.fleet.ray_job import NotPlaced
from ramet.gateway.server import Gateway
from ramet.serving.instance import RUN_TOKEN_VARIABLE, RUN_VARIABLE
from ramet.settings import secrets_in, unanchored
from ramet.web.client import raise_file_limit, within_file_limit
from ramet.web.server import serving

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=RouteSettings)

_SHARED_KEYS = [name for name in GymSettings.model_fields if name not in RUN_KEYS]
_ADVICE = "placement_strategy: LOCAL runs the same instances as processes of this machine"
_OF_THIS_MACHINE = ("RAY_", "CUDA_", "SLURM_", "KUBERNETES_", "RAMET_TOKEN", "TMPDIR", "XDG_RUNTIME_DIR")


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
    plan: Plan
    shards: list[Shard]
    routes: dict[str, str] = field(default_factory=dict)
    """From every name that a row may use to its shard."""


async def open_shards(config: Config, plan: Plan, problems: list[str]) -> Shards:
    """Composes each shard's Gym config, and starts nothing."""
    settings = config.env.nemo_gym
    assert settings is not None
    opened = Shards(plan, [await _open(settings, each, problems) for each in plan.shards])
    entries = {shard.plan.name: shard.entries for shard in opened.shards}
    opened.routes = {name: shard for shard, each in entries.items() for name in routes_in(each)}
    try:
        route_map(entries, [POLICY, *plan.allowed_duplicates])
    except ConfigError as error:
        problems += error.problems
    if all(shard.gym or "config_paths" not in shard.plan.config for shard in opened.shards):
        problems += _unused(opened, settings)
    if not any("config_paths" in each.config for each in plan.shards):
        of_gym = settings.without_effect("unless a shard has config_paths", *_SHARED_KEYS)
        problems += [f"env.nemo_gym.{key}: {reason}" for key, reason in of_gym]
    if plan.strategy != STRICT_SPREAD:
        problems += _port_clashes(opened)
    for index, shard in enumerate(opened.shards):
        where = f"env.nemo_gym.shards.{index}"
        for name in shard.plan.environments:
            own = config.env.named.get(name)
            if own is None and name not in config.env.vf:
                known = [*config.env.named, *config.env.vf]
                problems.append(f"{where}.environments: there is no {name!r}; the config has {known} [unknown_route]")
            elif own is not None and (own.agent or own.url or not own.gives_reward):
                problems.append(f"{where}.environments: {name!r} has no server to run, as only a reward or a type has")
        if plan.strategy != LOCAL and shard.slot.gpus > settings.ray_num_gpus_per_node:
            limit = f"ray_num_gpus_per_node is {settings.ray_num_gpus_per_node}; use replicas to span nodes"
            problems.append(f"{where}: an instance of {shard.plan.name!r} needs {shard.slot.gpus} GPUs, but {limit}")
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


def _unused(opened: Shards, settings: GymSettings) -> list[str]:
    """A key that several shards are given is wrong only if none of them uses it."""
    unused = [shard.gym.unused() if shard.gym else _unused_without_gym(shard.plan) for shard in opened.shards]
    given = [
        [*shard.plan.config, *(f"attach.{name}" for name in settings.attach if shard.gym)] for shard in opened.shards
    ]
    used = {key for keys, found in zip(given, unused, strict=True) for key in keys if key not in found}
    return list({key: problem for found in unused for key, problem in found.items() if key not in used}.values())


def _unused_without_gym(plan: ShardPlan) -> dict[str, str]:
    reason = f"has no effect on {plan.name!r}, which has no config_paths; its environments have settings of their own"
    own = {key: f"env.nemo_gym.{key}: {reason}" for key in plan.config if key in GymSettings.model_fields}
    return unused_keys(plan.config, "", ()) | own


@dataclass(frozen=True, slots=True)
class Site:
    """What the run gives to its instances."""

    config: Config
    members: Mapping[str, Mapping[str, Member]]
    gateway: Gateway
    strangers: Strangers
    log_dir: Path
    ordered: bool


async def start(opened: Shards, cluster: Cluster, site: Site, stack: AsyncExitStack) -> None:
    """Returns once every instance is up. `stack` stops them, and then frees their places."""
    slots = {label: shard.slot for shard in opened.shards for label in shard.plan.labels}
    logger.info("Starting the instances %s (%s).", ", ".join(slots), opened.plan.strategy)
    raise_file_limit()
    placement = await _placement(opened.plan.strategy, slots, site, stack)
    await _start_on(placement, opened, cluster, site, stack)


async def _start_on(placement: Placement, opened: Shards, cluster: Cluster, site: Site, stack: AsyncExitStack) -> None:
    settings, token = site.config.env.nemo_gym, secrets.token_hex(24)
    assert settings is not None
    gateway_url = await stack.enter_async_context(site.gateway.serving(placement.address, token=token))
    run_url = await stack.enter_async_context(serving(cluster.routes(), placement.address, token=token))
    count = sum(shard.plan.replicas for shard in opened.shards)

    async def run(label: str, life: str, output: Output) -> str:
        variables = {RUN_VARIABLE: f"{run_url}/instances/{life}", RUN_TOKEN_VARIABLE: token}
        return await placement.run(label, "ramet.serving.instance", variables, output)

    def services(urls: dict[str, str], fleet: Fleet) -> Services:
        return Services(site.gateway, gateway_url, urls, site.ordered, fleet, token)

    def parts(shard: Shard, contents: Contents) -> Parts:
        gym = shard.gym.copy(contents.gym, site.strangers) if shard.gym and contents.gym else None
        return Parts(contents, gym, site.members)

    blueprints = {}
    for shard in opened.shards:
        contents = _contents(shard, site.config, count)
        hidden = secrets_in([site.config.model_dump(), shard.gym.values() if shard.gym else {}])
        job = {
            "contents": contents.model_dump(mode="json"),
            "secrets": list(hidden),
            "gateway_url": gateway_url,
            "silence_timeout_s": settings.silence_timeout_s,
            "environment": {name: value for name, value in os.environ.items() if not name.startswith(_OF_THIS_MACHINE)},
            "search_path": sys.path,
            "folder": str(Path.cwd()),
        }
        for label in shard.plan.labels:
            log_dir = log_dir_of(shard.plan.config_of(label), site.log_dir / label)
            timeouts = settings.startup_timeout_s, settings.silence_timeout_s
            blueprints[label] = Blueprint(
                job, partial(run, label), partial(parts, shard, contents), services, log_dir, hidden, *timeouts
            )
    await stack.enter_async_context(cluster.running(blueprints))


async def _placement(strategy: str, slots: Mapping[str, Slot], site: Site, stack: AsyncExitStack) -> Placement:
    settings = site.config.env.nemo_gym
    assert settings is not None
    if strategy == LOCAL:
        return LocalPlacement(slots)
    if strategy != STRICT_SPREAD and len(slots) > 1:
        logger.info("With %s, instances may share a node, and so may fail together.", strategy)
    address = unanchored((settings.model_extra or {}).get("ray_head_node_address"))
    request = RayRequest(
        address, settings.ray_namespace, strategy, settings.ray_gpu_nodes, settings.placement_timeout_s
    )
    if address is None and strategy == STRICT_SPREAD and len(slots) > 1:
        raise ShardSetupError(
            f"STRICT_SPREAD needs {len(slots)} nodes, but without ray_head_node_address the cluster is this machine "
            f"alone. {_ADVICE} [placement_failed]"
        )
    if find_spec("ray") is None:
        raise ConfigError(f"env.nemo_gym.shards: they need Ramet's 'ray' extra; or else {_ADVICE}")
    try:
        return await stack.enter_async_context(on_ray(slots, request, Output("ray", log_file(site.log_dir, "ray"))))
    except NotPlaced as error:
        raise ShardSetupError(f"{error}{'' if address else f' {_ADVICE}'} [placement_failed]") from error


def _contents(shard: Shard, config: Config, instances: int) -> Contents:
    def bounded(settings: S) -> S:
        # An episode may hold a connection to the gateway, and one to its server unless that takes whole groups.
        wanted, files = settings.max_concurrency or DEFAULT_CONCURRENCY, 2 if isinstance(settings, GymSettings) else 1.5
        if (limit := within_file_limit(wanted, files * instances, share=0.8)) < wanted:
            logger.info("The limit on open files allows an instance of %s %d episodes at once.", shard.plan.name, limit)
        return settings.model_copy(update={"max_concurrency": limit})

    names = shard.plan.environments
    variables: dict[str, Any] = shard.gym.config.variables if shard.gym else unanchored(shard.plan.config)
    return Contents(
        gym=bounded(shard.gym.settings) if shard.gym else None,
        python={name: bounded(settings) for name, settings in config.env.named.items() if name in names},
        vf={name: bounded(settings) for name, settings in config.env.vf.items() if name in names},
        tokenizer=config.policy.tokenizer.name or config.policy.model_name,
        variables=variables,
    )
