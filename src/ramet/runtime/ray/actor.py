"""The actor of one slot. Its command runs under a keeper, and so ends with all its children when the actor dies."""

import asyncio
from collections.abc import Mapping

import ray

from ramet.runtime.coroutines import cancel
from ramet.runtime.gpus import VISIBLE
from ramet.runtime.placement import command_for
from ramet.runtime.processes.child import Output, run


class CommandActor:
    def __init__(self) -> None:
        self._running: list[asyncio.Task[int]] = []

    async def ping(self) -> None:
        return

    async def run(self, module: str, variables: Mapping[str, str]) -> tuple[int, list[str]]:
        """The exit code, and the last lines."""
        gpus = {VISIBLE: ",".join(map(str, ray.get_gpu_ids()))}
        node, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        output = Output(module, quiet=True)
        self._running = [
            asyncio.create_task(run(command_for(module, {**variables, **gpus}, node, address), output.write))
        ]
        await asyncio.wait(self._running)
        return -1 if self._running[0].cancelled() else self._running[0].result(), list(output.last_lines)

    async def stop(self) -> None:
        await cancel(self._running)
