"""The process that talks to Ray for a run: it holds one placement group, and an actor in each of its bundles."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import ray
from aiohttp import web
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ramet.errors import describe
from ramet.runtime.coroutines import within
from ramet.runtime.http.server import body_of, reply
from ramet.runtime.placement import GRACE_S, RayRequest, Slot
from ramet.runtime.processes.jobs import given_job
from ramet.runtime.ray.actor import CommandActor
from ramet.runtime.ray.job import init_options, serve_job

_NODE_ID_LABEL = "ray.io/node-id"


class _Job:
    def __init__(self, request: RayRequest, slots: dict[str, Slot]) -> None:
        self._request = request
        self._slots = slots
        self._group: Any = None
        self._bundles = list(range(len(slots)))
        self._actors: dict[str, Any] = {}

    async def place(self, _: web.Request) -> web.Response:
        request, deadline = self._request, time.monotonic() + self._request.timeout_s
        while unknown := [name for name, found in self._gpu_nodes().items() if not found]:
            if request.address is None or time.monotonic() > deadline:
                return self._refusal(f"ray_gpu_nodes names {unknown}, which the cluster does not have")
            await asyncio.sleep(1)
        ids = ",".join(node for found in self._gpu_nodes().values() for node in found)
        bundles = [{"CPU": slot.cpus} | ({"GPU": slot.gpus} if slot.gpus else {}) for slot in self._slots.values()]
        selectors = [{_NODE_ID_LABEL: f"in({ids})"} if ids and "GPU" in bundle else {} for bundle in bundles]
        # A cluster of our own will not grow, so there is nothing to wait for.
        totals = ray.cluster_resources()
        if request.address is None and any(
            sum(b.get(key, 0) for b in bundles) > totals.get(key, 0) for key in ("CPU", "GPU")
        ):
            return self._refusal("the instances do not fit on this machine")
        self._group = placement_group(bundles, request.strategy, bundle_label_selector=selectors if ids else None)
        while not await asyncio.to_thread(self._group.wait, 0.5):  # Short waits, so that the process can exit.
            if time.monotonic() > deadline:
                limit = f"{request.strategy} within {request.timeout_s:g} s"
                return self._refusal(f"the instances could not be placed as {limit}")
        if len(set(self._slots.values())) == 1:  # Neighbouring ranks talk the most, so they are to share a node.
            self._bundles.sort(key=placement_group_table(self._group)["bundles_to_node_id"].get)
        return reply({"address": ray.util.get_node_ip_address()})

    async def run(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        slot = self._slots[name := body["slot"]]
        where = PlacementGroupSchedulingStrategy(self._group, self._bundles[list(self._slots).index(name)])
        options = {"num_cpus": slot.cpus, "num_gpus": slot.gpus, "scheduling_strategy": where}
        await self._stop(name)
        actor = self._actors[name] = ray.remote(CommandActor).options(**options).remote()
        try:
            # After a node has died, Ray moves its bundle to another that has room, and the actor waits for that.
            await within(max(self._request.timeout_s, 60), actor.ping.remote())
            code, lines = await actor.run.remote(body["module"], body["variables"])
            return reply({"how": f"exited with code {code}", "lines": lines})
        except TimeoutError:
            return reply({"how": f"found no node. {_free()}", "lines": []})
        except RayError as error:
            return reply(
                {"how": f"died with its actor or its node ({' '.join(describe(error).split()):.300})", "lines": []}
            )

    async def stop(self, request: web.Request) -> web.Response:
        await self._stop((await body_of(request))["slot"])
        return reply({})

    async def close(self) -> None:
        await asyncio.gather(*map(self._stop, list(self._actors)))
        if self._group is not None:
            remove_placement_group(self._group)

    async def _stop(self, name: str) -> None:
        if (actor := self._actors.pop(name, None)) is not None:
            with suppress(RayError, TimeoutError):
                await within(GRACE_S + 2, actor.stop.remote())
            ray.kill(actor)

    def _gpu_nodes(self) -> dict[str, list[str]]:
        """A node's id changes whenever it starts, so its address or host name will do too."""
        keys = ("NodeID", "NodeManagerAddress", "NodeManagerHostname")
        nodes = [node for node in ray.nodes() if node["Alive"]]
        return {
            name: [n["NodeID"] for n in nodes if name in map(n.get, keys)] for name in self._request.gpu_nodes or ()
        }

    def _refusal(self, reason: str) -> web.Response:
        wanted = ", ".join(f"{name} {slot.cpus:g} CPUs and {slot.gpus} GPUs" for name, slot in self._slots.items())
        among = f" (GPUs only on {list(nodes)})" if (nodes := self._request.gpu_nodes) else ""
        return reply({"error": f"{reason}. Wanted: {wanted}{among}. {_free()}"})


def _free() -> str:
    free, told = ray._private.state.available_resources_per_node(), []
    for node in (node for node in ray.nodes() if node["Alive"]):
        cpus, gpus = (free.get(node["NodeID"], {}).get(kind, 0) for kind in ("CPU", "GPU"))
        told.append(f"{node['NodeManagerAddress']} ({node['NodeID']:.8}) {cpus:g} CPUs and {gpus:g} GPUs")
    return f"Free: {', '.join(told)}"


async def _serve(job: _Job, token: str) -> None:
    try:
        await serve_job([web.post("/place", job.place), web.post("/run", job.run), web.post("/stop", job.stop)], token)
    finally:
        await job.close()


def main() -> None:
    job = given_job()
    request = RayRequest(**job["request"])
    ray.init(namespace=request.namespace, **init_options(request.address))
    try:
        asyncio.run(_serve(_Job(request, {name: Slot(**slot) for name, slot in job["slots"].items()}), job["token"]))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
