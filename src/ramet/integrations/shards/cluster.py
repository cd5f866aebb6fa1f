"""All instances of a run, and the runner that hands groups to them.

One block, `Cluster.running`, owns their lives. However it ends, every instance is stopped, side by side and within a
bound, and the first error is the one that is raised.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from aiohttp import web

from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.errors import Outage, Problem, RunError, ShardSetupError
from ramet.integrations.shards.instance import Instance, InstanceSpec, Report
from ramet.integrations.shards.routing import Dispatcher
from ramet.records import Metrics
from ramet.runtime.coroutines import cancel, uninterrupted
from ramet.runtime.http.server import HttpError, body_of, reply
from ramet.runtime.servers.launcher import Fleet

_STARTS_BEFORE_GIVING_UP = 3
_REMEMBERED_GROUPS = 1 << 16


class Cluster:
    """`fleet` is the run's, and is told when an instance goes up or down, or a shard is lost for good."""

    def __init__(self, dispatcher: Dispatcher, fleet: Fleet, *, by_load: bool) -> None:
        self.instances: dict[str, Instance] = {}
        self._dispatcher = dispatcher
        self._fleet = fleet
        self._by_load = by_load
        self._change = asyncio.Event()
        self._failure: RunError | None = None
        self._homes: OrderedDict[str, Instance] = OrderedDict()

    def routes(self) -> list[web.RouteDef]:
        """What instances call."""

        def instance_of(request: web.Request) -> Instance:
            life = request.match_info["life"]
            for instance in self.instances.values():
                if instance.life_id == life:
                    return instance
            raise HttpError(404, "this instance has been replaced")

        async def job(request: web.Request) -> web.Response:
            return reply(instance_of(request).spec.job)

        async def report(request: web.Request) -> web.Response:
            body = await body_of(request)
            instance_of(request).hear(Report(**body))
            return reply({})

        return [web.get("/instances/{life}/job", job), web.post("/instances/{life}/report", report)]

    @asynccontextmanager
    async def running(self, specs: Mapping[str, InstanceSpec]) -> AsyncIterator[None]:
        self.instances = {label: Instance(label, each, self._changed) for label, each in specs.items()}
        supervisors = [asyncio.create_task(each.supervise()) for each in self.instances.values()]
        for supervisor in supervisors:
            supervisor.add_done_callback(self._supervisor_ended)
        try:
            while not all(each.started for each in self.instances.values()):
                await self._change.wait()
                for each in self.instances.values():
                    if each.cause:
                        raise ShardSetupError(Problem("", f"the instance {each.label} {each.cause}", "start_failed"))
                if self._failure is not None:
                    raise self._failure
            yield
        finally:
            await uninterrupted(cancel(supervisors))

    async def instance_for(self, route: str, episodes: Sequence[ManagedEpisode]) -> Instance:
        """Rollouts that are played again stay with their siblings' instance, unless they are the whole group."""
        group_id, _, group_size = episodes[0].attempt
        home = self._homes.get(group_id)
        if home and len(episodes) < group_size:
            # An instance that has lost a call is in doubt until its next report.
            await self._until(lambda: home.up or not home.started or bool(home.report and home.report.down), episodes)
            if home.up:
                return home
        label = await self._until(lambda: self._dispatcher.pick(route, self._load), episodes)
        self._homes[group_id] = self.instances[label]
        if len(self._homes) > _REMEMBERED_GROUPS:
            self._homes.popitem(last=False)
        return self.instances[label]

    def take_metrics(self) -> Metrics:
        """Each instance's metrics since the last call."""
        metrics: Metrics = {}
        for label, each in self.instances.items():
            groups = each.counts["groups"]
            metrics[f"timing/rollout/routing/groups/{label}"] = groups
            metrics[f"timing/rollout/shard/{label}/group_seconds"] = each.seconds / groups if groups else None
            metrics[f"shard/{label}/up"] = float(each.started)
            for name in ("outages", "server_restarts", "replacements"):
                metrics[f"shard/{label}/num_{name}"] = each.counts[name]
            each.counts.clear()
            each.seconds = 0.0
        return metrics

    async def _until(self, find: Callable[[], Any], episodes: Sequence[ManagedEpisode]) -> Any:
        found = find()
        if found:
            return found
        with ExitStack() as waiting:
            for episode in episodes:
                waiting.enter_context(episode.suspended())
            while self._failure is None:
                await self._change.wait()
                found = find()
                if found:
                    return found
        raise Outage(str(self._failure))

    def _load(self, label: str) -> int | None:
        instance = self.instances[label]
        return instance.in_flight * self._by_load if instance.up else None

    def _changed(self) -> None:
        shards: dict[str, list[Instance]] = {}
        for label, instance in self.instances.items():
            shards.setdefault(label.partition("/")[0], []).append(instance)
        for name, (first, *others) in shards.items():
            if all(each.failed_starts >= _STARTS_BEFORE_GIVING_UP for each in (first, *others)):
                self._fail(RunError(f"the shard {name} has no instance left, and {first.label} {first.cause}"))
        self._fleet.on_change()
        self._change.set()
        self._change = asyncio.Event()

    def _supervisor_ended(self, supervisor: "asyncio.Task[None]") -> None:
        if not supervisor.cancelled():
            failure = RunError(f"an instance can no longer be supervised: {supervisor.exception()!r}")
            failure.__cause__ = supervisor.exception()
            self._fail(failure)
            self._changed()

    def _fail(self, failure: RunError) -> None:
        self._failure = self._failure or failure
        self._fleet.fail(self._failure)


class ShardedRunner(Runner):
    """Stands for an environment on every instance of its shard."""

    scores_again = False

    def __init__(self, name: str, route: str, cluster: Cluster, *, scores_together: bool) -> None:
        self._name = name
        self._route = route
        self._cluster = cluster
        self.scores_together = scores_together

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        instance = await self._cluster.instance_for(self._route, episodes)
        results, self.scores_together = await instance.play(self._name, episodes)
        return results
