"""The class that Ray Serve makes replicas of. Serve's applications outlive their job, so an orphan deletes its own."""

import asyncio
from typing import Any

import ray
from ray import serve
from ray.serve._private import replica

from ramet.engines.vllm.ray_serve.replica_agent import ReplicaAgent
from ramet.runtime.coroutines import cancel
from ramet.runtime.servers.agent import Orphaned


class VllmReplica:
    async def __init__(self, run_url: str, token: str, node: str) -> None:  # type: ignore[misc]
        address = ray.util.get_node_ip_address()
        _confine_grpc(address)
        self._application = serve.get_replica_context().app_name
        self._life = asyncio.create_task(self._live(ReplicaAgent(run_url, token, node, address)))

    async def _live(self, agent: ReplicaAgent) -> None:
        try:
            await agent.live()
        except Orphaned:
            await asyncio.to_thread(serve.delete, self._application, False)

    async def check_health(self) -> None:
        if self._life.done():
            raise RuntimeError("its vLLM server has ended") from self._life.exception()

    async def __del__(self) -> None:
        if not self._life.done():
            await cancel([self._life])


def _confine_grpc(address: str) -> None:
    """Serve opens a port on every interface once a replica is built, and has no setting for it."""
    add_port = getattr(replica, "add_port_to_grpc_server", None)
    if add_port is not None:

        def on_address(server: Any, where: str) -> Any:
            return add_port(server, where.replace("[::]", f"[{address}]" if ":" in address else address))

        replica.add_port_to_grpc_server = on_address
