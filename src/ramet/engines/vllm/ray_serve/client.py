"""The process that talks to Ray Serve for a run. It touches only the applications that it has made."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import ray
from ray import serve

from ramet.engines.vllm.ray_serve.actor import VllmReplica
from ramet.engines.vllm.ray_serve.deployment import ANY_NODE, THIS_NODE
from ramet.runtime.processes.jobs import given_job
from ramet.runtime.ray.driver import NODE_ID_LABEL, drive

_CONTROLLER = {"name": "SERVE_CONTROLLER_ACTOR", "namespace": "serve"}


class _Applications:
    """`nodes` has the number of replicas for each choice of node. Each choice is one application."""

    def __init__(self, nodes: dict[str, int], gpus: int, is_shared: bool) -> None:
        self._nodes = nodes
        self._gpus = gpus
        self._is_shared = is_shared
        self._names = {node: f"ramet-{secrets.token_hex(4)}" for node in nodes}
        self._deployed = self._started_serve = False

    async def deploy(self, url: str, token: str) -> None:
        await asyncio.to_thread(self._deploy, url, token)

    async def status(self) -> dict[str, Any]:
        return await asyncio.to_thread(self._status)

    def close(self) -> None:
        if not self._deployed:
            return
        for wait in (False, True):
            for name in self._names.values():
                serve.delete(name, wait)
        if self._is_shared and self._started_serve and not serve.status().applications:
            serve.shutdown()

    def _deploy(self, url: str, token: str) -> None:
        self._started_serve = not _is_serve_running()
        if not self._is_shared:  # Elsewhere this would hold for other people's applications too.
            serve.start(proxy_location="Disabled")
        targets = [
            serve.RunTarget(self._deployment(node).bind(url, token, node), name, route_prefix=None)
            for node, name in self._names.items()
        ]
        self._deployed = True
        serve.run_many(targets, wait_for_applications_running=False)

    def _deployment(self, node: str) -> Any:
        options: dict[str, Any] = {"num_cpus": 0}
        if node != ANY_NODE:
            here = ray.get_runtime_context().get_node_id()
            options["label_selector"] = {NODE_ID_LABEL: here if node == THIS_NODE else node}
        if ray.cluster_resources().get("GPU"):
            options["num_gpus"] = self._gpus
        return serve.deployment(
            VllmReplica,
            name="vllm",
            num_replicas=self._nodes[node],
            ray_actor_options=options,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=10,
        )

    def _status(self) -> dict[str, Any]:
        ours = [each for name, each in serve.status().applications.items() if name in self._names.values()]
        failed = [each for each in ours if each.status == "DEPLOY_FAILED"]
        if failed:
            told = [failed[0].message, *(each.message for each in failed[0].deployments.values())]
            return {"failed": True, "message": " ".join(told)[-1500:]}
        wanted = f"{sum(self._nodes.values())} replicas with {self._gpus} GPUs each, on one node"
        free = ray.available_resources().get("GPU", 0)
        return {"failed": False, "message": f"Wanted: {wanted}. The cluster has {free:g} GPUs left."}


def _is_serve_running() -> bool:
    with suppress(ValueError):
        return ray.get_actor(**_CONTROLLER) is not None
    return False


if __name__ == "__main__":
    job = given_job()
    apps = _Applications(job["nodes"], job["gpus"], is_shared=bool(job["address"]))
    # Serve would otherwise print the output of every job on the cluster here.
    drive(job, {"/deploy": apps.deploy, "/status": apps.status}, apps.close, log_to_driver=False)
