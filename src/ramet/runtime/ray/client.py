"""The process that talks to Ray for a run: it holds one placement group, and an actor in each of its bundles."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ramet.errors import describe
from ramet.runtime.coroutines import all_of, within
from ramet.runtime.placement import GRACE_S, Slot
from ramet.runtime.processes.jobs import given_job
from ramet.runtime.ray.actor import CommandActor
from ramet.runtime.ray.driver import NODE_ID_LABEL, Calls, drive
from ramet.runtime.ray.placement import RayRequest


class _PlacementGroup:
    def __init__(self, request: RayRequest, slots: dict[str, Slot]) -> None:
        self._request = request
        self._slots = slots
        self._group: Any = None
        self._bundles = list(range(len(slots)))
        self._actors: dict[str, Any] = {}

    def close(self) -> None:
        asyncio.run(all_of(map(self.stop, list(self._actors))))
        if self._group is not None:
            remove_placement_group(self._group)

    async def place(self) -> dict[str, str]:
        request = self._request
        deadline = time.monotonic() + request.timeout_s
        while unknown := [name for name, found in self._gpu_nodes().items() if not found]:
            if request.address is None or time.monotonic() > deadline:
                return self._refusal(f"ray_gpu_nodes names {unknown}, which the cluster does not have")
            await asyncio.sleep(1)
        ids = ",".join(node for found in self._gpu_nodes().values() for node in found)
        bundles = [{"CPU": slot.cpus} | ({"GPU": slot.gpus} if slot.gpus else {}) for slot in self._slots.values()]
        selectors = [{NODE_ID_LABEL: f"in({ids})"} if ids and "GPU" in bundle else {} for bundle in bundles]
        totals = ray.cluster_resources()
        fits = all(sum(bundle.get(key, 0) for bundle in bundles) <= totals.get(key, 0) for key in ("CPU", "GPU"))
        if request.address is None and not fits:  # A cluster of our own will not grow, so waiting is no use.
            return self._refusal("the instances do not fit on this machine")
        self._group = placement_group(bundles, request.strategy, bundle_label_selector=selectors if ids else None)
        while not await asyncio.to_thread(self._group.wait, 0.5):  # Short waits, so that the process can exit.
            if time.monotonic() > deadline:
                limit = f"{request.strategy} within {request.timeout_s:g} s"
                return self._refusal(f"the instances could not be placed as {limit}")
        if len(set(self._slots.values())) == 1:  # Neighbouring ranks talk the most, so they are to share a node.
            self._bundles.sort(key=placement_group_table(self._group)["bundles_to_node_id"].get)
        return {"address": ray.util.get_node_ip_address()}

    async def run(self, slot: str, module: str, variables: dict[str, str]) -> tuple[str, list[str]]:
        """Return how the module has ended, and its last lines."""
        needs = self._slots[slot]
        where = PlacementGroupSchedulingStrategy(self._group, self._bundles[list(self._slots).index(slot)])
        options = {"num_cpus": needs.cpus, "num_gpus": needs.gpus, "scheduling_strategy": where}
        await self.stop(slot)
        actor = self._actors[slot] = ray.remote(CommandActor).options(**options).remote()
        try:
            # After a node has died, Ray moves its bundle to another that has room, and the actor waits for that.
            await within(max(self._request.timeout_s, 60), actor.ping.remote())
            code, lines = await actor.run.remote(module, variables)
            return f"exited with code {code}", lines
        except TimeoutError:
            return f"found no node. {_free()}", []
        except RayError as error:
            return f"died with its actor or its node ({' '.join(describe(error).split()):.300})", []

    async def stop(self, slot: str) -> None:
        actor = self._actors.pop(slot, None)
        if actor is not None:
            with suppress(RayError, TimeoutError):
                await within(GRACE_S + 2, actor.stop.remote())
            ray.kill(actor)

    def _gpu_nodes(self) -> dict[str, list[str]]:
        """A node's id changes whenever it starts, so its address or host name will do too."""
        keys = ("NodeID", "NodeManagerAddress", "NodeManagerHostname")
        names = self._request.gpu_nodes or ()
        nodes = _live_nodes()
        return {name: [node["NodeID"] for node in nodes if name in map(node.get, keys)] for name in names}

    def _refusal(self, reason: str) -> dict[str, str]:
        wanted = ", ".join(f"{name} {slot.cpus:g} CPUs and {slot.gpus} GPUs" for name, slot in self._slots.items())
        if self._request.gpu_nodes:
            wanted += f" (GPUs only on {list(self._request.gpu_nodes)})"
        return {"error": f"{reason}. Wanted: {wanted}. {_free()}"}


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _free() -> str:
    free = ray._private.state.available_resources_per_node()
    told = []
    for node in _live_nodes():
        cpus, gpus = (free.get(node["NodeID"], {}).get(kind, 0) for kind in ("CPU", "GPU"))
        told.append(f"{node['NodeManagerAddress']} ({node['NodeID']:.8}) {cpus:g} CPUs and {gpus:g} GPUs")
    return f"Free: {', '.join(told)}"


if __name__ == "__main__":
    job = given_job()
    request = RayRequest(**job["request"])
    slots = {name: Slot(**slot) for name, slot in job["slots"].items()}
    group = _PlacementGroup(request, slots)
    calls: Calls = {"/place": group.place, "/run": group.run, "/stop": group.stop}
    drive(job, calls, group.close, namespace=request.namespace)
