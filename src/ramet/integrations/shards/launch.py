"""Places and starts the instances of a run's shards."""

import logging
import os
import secrets
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from ramet.config.schema import Config
from ramet.envs.route_settings import RouteSettings
from ramet.errors import ConfigError, ShardSetupError
from ramet.gateway.server import Gateway
from ramet.gateway.services import DEFAULT_CONCURRENCY, Services
from ramet.integrations.gym.agent import UnrecordedCallers
from ramet.integrations.gym.launching import log_dir_of
from ramet.integrations.gym.settings import GymSettings
from ramet.integrations.shards.cluster import Cluster
from ramet.integrations.shards.instance import InstanceSpec
from ramet.integrations.shards.instance_main import RUN_TOKEN_VARIABLE, RUN_VARIABLE
from ramet.integrations.shards.loading import Shard, Shards
from ramet.integrations.shards.parts import ShardContents, ShardEnvironments
from ramet.integrations.shards.plan import LOCAL, STRICT_SPREAD
from ramet.integrations.verifiers.runner import Member
from ramet.redaction import hidden
from ramet.runtime.http.client import raise_file_limit, within_file_limit
from ramet.runtime.http.server import serving
from ramet.runtime.placement import LocalPlacement, Placement, RayRequest, Slot, on_ray
from ramet.runtime.processes.child import Output
from ramet.runtime.ray.job import NotPlaced
from ramet.runtime.servers.launcher import Fleet, log_file
from ramet.settings import unanchored

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=RouteSettings)

_ADVICE = "placement_strategy: LOCAL runs the same instances as processes of this machine"
_OF_THIS_MACHINE = ("RAY_", "CUDA_", "SLURM_", "KUBERNETES_", "RAMET_TOKEN", "TMPDIR", "XDG_RUNTIME_DIR")


@dataclass(frozen=True, slots=True)
class Site:
    """What the run gives to its instances."""

    config: Config
    members: Mapping[str, Mapping[str, Member]]
    gateway: Gateway
    unrecorded: UnrecordedCallers
    log_dir: Path
    ordered: bool


async def start(opened: Shards, cluster: Cluster, site: Site, stack: AsyncExitStack) -> None:
    """Returns once every instance is up. `stack` stops them, and then frees their places."""
    slots = {label: shard.slot for shard in opened.shards for label in shard.plan.labels}
    logger.info("Starting the instances %s (%s).", ", ".join(slots), opened.plan.strategy)
    raise_file_limit()
    placement, token = await _placement(opened, slots, site.log_dir, stack), secrets.token_hex(24)
    gateway_url = await stack.enter_async_context(site.gateway.serving(placement.address, token=token))
    run_url = await stack.enter_async_context(serving(cluster.routes(), placement.address, token=token))

    async def run(label: str, life: str, output: Output) -> str:
        variables = {RUN_VARIABLE: f"{run_url}/instances/{life}", RUN_TOKEN_VARIABLE: token}
        return await placement.run(label, "ramet.integrations.shards.instance_main", variables, output)

    def services(urls: dict[str, str], fleet: Fleet) -> Services:
        return Services(site.gateway, gateway_url, urls, site.ordered, fleet, token)

    def parts(shard: Shard, contents: ShardContents) -> ShardEnvironments:
        gym = shard.gym.copy(contents.gym, site.unrecorded) if shard.gym and contents.gym else None
        return ShardEnvironments(contents, gym, site.members)

    blueprints, timeouts = {}, (opened.settings.startup_timeout_s, opened.settings.silence_timeout_s)
    for shard in opened.shards:
        contents = _contents(shard, site.config, len(slots))
        job = _this_process() | {
            "contents": contents.model_dump(mode="json"),
            "secrets": hidden(),
            "gateway_url": gateway_url,
            "silence_timeout_s": opened.settings.silence_timeout_s,
        }
        for label in shard.plan.labels:
            log_dir = log_dir_of(shard.plan.config_of(label), site.log_dir / label)
            blueprints[label] = InstanceSpec(
                job, partial(run, label), partial(parts, shard, contents), services, log_dir, *timeouts
            )
    await stack.enter_async_context(cluster.running(blueprints))


def _this_process() -> dict[str, Any]:
    """What an instance adopts."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THIS_MACHINE)}
    return {"environment": variables, "search_path": sys.path, "folder": str(Path.cwd())}


async def _placement(opened: Shards, slots: Mapping[str, Slot], log_dir: Path, stack: AsyncExitStack) -> Placement:
    settings, strategy = opened.settings, opened.plan.strategy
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
        return await stack.enter_async_context(on_ray(slots, request, Output("ray", log_file(log_dir, "ray"))))
    except NotPlaced as error:
        raise ShardSetupError(f"{error}{'' if address else f' {_ADVICE}'} [placement_failed]") from error


def _contents(shard: Shard, config: Config, instances: int) -> ShardContents:
    def bounded(settings: S) -> S:
        # An episode may hold a connection to the gateway, and one to its server unless that takes whole groups.
        wanted, files = settings.max_concurrency or DEFAULT_CONCURRENCY, 2 if isinstance(settings, GymSettings) else 1.5
        if (limit := within_file_limit(wanted, files * instances, share=0.8)) < wanted:
            logger.info("The limit on open files allows an instance of %s %d episodes at once.", shard.plan.name, limit)
        return settings.model_copy(update={"max_concurrency": limit})

    names = shard.plan.environments
    variables: dict[str, Any] = shard.gym.config.variables if shard.gym else unanchored(shard.plan.config)
    return ShardContents(
        gym=bounded(shard.gym.settings) if shard.gym else None,
        python={name: bounded(settings) for name, settings in config.env.named.items() if name in names},
        vf={name: bounded(settings) for name, settings in config.env.vf.items() if name in names},
        tokenizer=config.policy.tokenizer.name or config.policy.model_name,
        variables=variables,
    )
