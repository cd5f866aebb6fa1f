"""The actor of one slot. Its command runs under a reaper, and so ends with all its children when the actor dies."""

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
        node = ray.get_runtime_context().get_node_id()
        command = command_for(module, {**variables, **gpus}, node, ray.util.get_node_ip_address())
        output = Output(module, quiet=True)
        task = asyncio.create_task(run(command, output.write))
        self._running = [task]
        await asyncio.wait(self._running)
        return -1 if task.cancelled() else task.result(), list(output.last_lines)

    async def stop(self) -> None:
        await cancel(self._running)
