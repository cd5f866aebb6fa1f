"""The environments that run on shards. It places and starts their instances."""

import logging
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from ramet.envs.route_settings import RouteSettings
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, Problem, ShardSetupError
from ramet.gateway.services import DEFAULT_CONCURRENCY, Services
from ramet.integrations.gym.agent import UnrecordedCallers
from ramet.integrations.gym.launching import log_dir_of
from ramet.integrations.gym.serving.head import instance
from ramet.integrations.gym.settings import GymSettings
from ramet.integrations.shards.checks import Shard, Shards
from ramet.integrations.shards.cluster import Cluster, ShardedRunner
from ramet.integrations.shards.instance import InstanceSpec, ShardContents
from ramet.integrations.shards.instance_main import RUN_TOKEN_VARIABLE, RUN_VARIABLE
from ramet.integrations.shards.plan import LOCAL, STRICT_SPREAD
from ramet.integrations.shards.routing import Dispatcher
from ramet.integrations.verifiers.provider import VerifiersProvider
from ramet.providers.base import Provider, Providers
from ramet.records import Metrics
from ramet.redaction import hidden
from ramet.runtime.http.client import raise_file_limit, within_file_limit
from ramet.runtime.http.server import serving
from ramet.runtime.placement import LocalPlacement, Placement, Slot
from ramet.runtime.processes.child import Output
from ramet.runtime.ray.job import NotPlaced
from ramet.runtime.ray.placement import RayRequest, on_ray
from ramet.runtime.servers.launcher import Fleet, Launcher, log_file
from ramet.runtime.servers.supervisor import ServerSpec
from ramet.settings import unanchored

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=RouteSettings)

_ADVICE = "placement_strategy: LOCAL runs the same instances as processes of this machine"
_OF_THIS_MACHINE = ("RAY_", "CUDA_", "SLURM_", "KUBERNETES_", "RAMET_TOKEN", "TMPDIR", "XDG_RUNTIME_DIR")


class ShardsProvider(Providers):
    """Its members know the environments and their data, but are never connected. Each instance has its own."""

    def __init__(self, shards: Shards, others: Sequence[Provider], tokenizer: str, fleet: Fleet) -> None:
        """`others` are the Python and `verifiers` providers that the shards name."""
        gyms = [shard.gym for shard in shards.shards if shard.gym]
        super().__init__([*others, *gyms])
        self._shards = shards
        self._tokenizer = tokenizer
        self._packages = {each.name: each for each in others if isinstance(each, VerifiersProvider)}
        self._unrecorded = UnrecordedCallers()
        self._stack = AsyncExitStack()
        self._stack.push_async_callback(super().close)
        self.unrecorded_caller = self._unrecorded.caller if gyms else None
        dispatcher = Dispatcher(shards.routes, {shard.plan.name: shard.plan.replicas for shard in shards.shards})
        self._cluster = Cluster(dispatcher, fleet, by_load=shards.settings.routing == "least_in_flight")
        sharded = {}
        for name, provided in self.environments.items():
            route = name if name in shards.routes else name.partition("/")[0]
            runner = ShardedRunner(name, route, self._cluster, scores_together=provided.runner.scores_together)
            runner.seats = provided.runner.seats
            sharded[name] = replace(provided, runner=runner)
        self.environments = sharded

    def servers(self, gateway_url: str) -> Sequence[ServerSpec]:
        return ()

    def configure(self, launcher: Launcher) -> Launcher:
        return launcher

    async def connect(self, services: Services) -> None:
        """Returns once every instance is up."""
        await self._stack.aclose()  # Ends the members' workers, since each instance loads its own.
        shards, settings, stack = self._shards.shards, self._shards.settings, self._stack
        slots = {label: shard.slot for shard in shards for label in shard.plan.labels}
        logger.info("Starting the instances %s (%s).", ", ".join(slots), self._shards.strategy)
        raise_file_limit()
        placement, token = await self._placement(slots, services.log_dir), secrets.token_hex(24)
        gateway_url = await stack.enter_async_context(services.gateway.serving(placement.address, token=token))
        run_url = await stack.enter_async_context(serving(self._cluster.routes(), placement.address, token=token))

        async def run(label: str, life: str, output: Output) -> str:
            variables = {RUN_VARIABLE: f"{run_url}/instances/{life}", RUN_TOKEN_VARIABLE: token}
            return await placement.run(label, "ramet.integrations.shards.instance_main", variables, output)

        def services_at(urls: dict[str, str], fleet: Fleet) -> Services:
            return replace(services, gateway_url=gateway_url, urls=urls, fleet=fleet, token=token)

        specs, timeouts = {}, (settings.startup_timeout_s, settings.silence_timeout_s)
        for shard in shards:
            contents = self._contents(shard, len(slots))
            job = _this_process() | {
                "contents": contents.model_dump(mode="json"),
                "secrets": hidden(),
                "gateway_url": gateway_url,
                "silence_timeout_s": settings.silence_timeout_s,
            }
            providers = partial(self._providers, shard, contents)
            for label in shard.plan.labels:
                log_dir = log_dir_of(shard.plan.config_of(label), services.log_dir / label)
                specs[label] = InstanceSpec(job, partial(run, label), providers, services_at, log_dir, *timeouts)
        await stack.enter_async_context(self._cluster.running(specs))

    def remote_servers(self) -> list[dict[str, Any]]:
        listed = []
        for label, each in self._cluster.instances.items():
            report = each.report
            where = {"shard": label, "node": report and f"{report.address} {report.node:.8}"}
            if report is None or not each.started:
                listed.append(instance("-", "instance", "", None) | where | {"up": False})
                continue
            for name, (url, pid) in report.servers.items():
                kind = self.server_kinds.get(name, "environment")
                listed.append(instance(name, kind, url, pid) | where | {"up": name not in report.down})
        return listed

    def take_metrics(self) -> Metrics:
        return self._cluster.take_metrics()

    async def close(self) -> None:
        """Stops the instances, and then frees their places."""
        await self._stack.aclose()

    async def _placement(self, slots: Mapping[str, Slot], log_dir: Path) -> Placement:
        settings, strategy = self._shards.settings, self._shards.strategy
        if strategy == LOCAL:
            return LocalPlacement(slots)
        address = unanchored((settings.model_extra or {}).get("ray_head_node_address"))
        if strategy != STRICT_SPREAD and len(slots) > 1:
            logger.info("With %s, instances may share a node, and so may fail together.", strategy)
        elif address is None and len(slots) > 1:
            reason = "but without ray_head_node_address the cluster is this machine alone"
            raise _not_placed(f"STRICT_SPREAD needs {len(slots)} nodes, {reason}. {_ADVICE}")
        if find_spec("ray") is None:
            raise ConfigError.at("env.nemo_gym.shards", f"they need Ramet's 'ray' extra; or else {_ADVICE}")
        request = RayRequest(
            address, settings.ray_namespace, strategy, settings.ray_gpu_nodes, settings.placement_timeout_s
        )
        output = Output("ray", log_file(log_dir, "ray"))
        try:
            return await self._stack.enter_async_context(on_ray(slots, request, output))
        except NotPlaced as error:
            raise _not_placed(str(error) if address else f"{error} {_ADVICE}") from error

    def _contents(self, shard: Shard, instances: int) -> ShardContents:
        def bounded(settings: S) -> S:
            # An episode may hold a connection to the gateway, and one to its server unless that takes whole groups.
            files = 2 if isinstance(settings, GymSettings) else 1.5
            wanted = settings.max_concurrency or DEFAULT_CONCURRENCY
            limit = within_file_limit(wanted, files * instances, share=0.8)
            if limit < wanted:
                logger.info("The limit on open files allows an instance of %s %d episodes.", shard.plan.name, limit)
            return settings.model_copy(update={"max_concurrency": limit})

        names = shard.plan.environments
        own = {name: each.settings for name, each in self.environments.items() if name in names}
        return ShardContents(
            gym=bounded(shard.gym.settings) if shard.gym else None,
            python={name: bounded(each) for name, each in own.items() if isinstance(each, EnvironmentSettings)},
            vf={name: bounded(each.settings) for name, each in self._packages.items() if name in names},
            tokenizer=self._tokenizer,
            variables=shard.gym.config.variables if shard.gym else unanchored(shard.plan.config),
        )

    def _providers(self, shard: Shard, contents: ShardContents) -> Providers:
        gym = shard.gym.copy(contents.gym, self._unrecorded) if shard.gym and contents.gym else None
        return contents.providers(gym, {name: each.members for name, each in self._packages.items()})


def _not_placed(reason: str) -> ShardSetupError:
    return ShardSetupError(Problem("", reason, "placement_failed"))


def _this_process() -> dict[str, Any]:
    """What an instance adopts."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THIS_MACHINE)}
    return {"environment": variables, "search_path": sys.path, "folder": str(Path.cwd())}
