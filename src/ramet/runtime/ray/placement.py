"""Runs long-running commands in the bundles of a Ray placement group."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ramet.errors import RequestFailed
from ramet.runtime.coroutines import uninterrupted, within
from ramet.runtime.http.client import Client
from ramet.runtime.placement import GRACE_S, Placement, Slot
from ramet.runtime.processes.child import Output
from ramet.runtime.ray.job import NotPlaced, ray_job


@dataclass(frozen=True, slots=True)
class RayRequest:
    """Without an `address`, a cluster of one node is started. GPUs are taken only from `gpu_nodes`, if given."""

    address: str | None
    namespace: str
    strategy: str
    gpu_nodes: Sequence[str] | None
    timeout_s: float


@dataclass(slots=True)
class _RayPlacement:
    client: Client
    address: str
    variables: Mapping[str, str]

    async def run(self, slot: str, module: str, variables: Mapping[str, str], output: Output) -> str:
        try:
            request = {"slot": slot, "module": module, "variables": {**self.variables, **variables}}
            how, lines = (await self.client.post("/run", request)).json()
        except RequestFailed as error:
            return f"was lost with Ray's client: {error}"
        except asyncio.CancelledError:
            with suppress(RequestFailed, TimeoutError):
                await uninterrupted(within(3 * GRACE_S, self.client.post("/stop", {"slot": slot})))
            raise
        output.write(lines)
        return f"{how}. {output.tail()}"


@asynccontextmanager
async def on_ray(slots: Mapping[str, Slot], request: RayRequest, output: Output) -> AsyncIterator[Placement]:
    """The slots are reserved for as long as the block runs."""
    job = {"request": asdict(request), "slots": {name: asdict(slot) for name, slot in slots.items()}}
    gpus = sum(slot.gpus for slot in slots.values())
    async with ray_job("ramet.runtime.ray.client", job, request.address, request.timeout_s, output, gpus) as client:
        try:
            placed = (await client.post("/place", {})).json()
        except RequestFailed as error:
            raise NotPlaced(f"{error}. {output.tail()}") from error
        if "error" in placed:
            raise NotPlaced(f"{placed['error']}.")
        yield _RayPlacement(client, placed["address"], {} if request.address else {"HOME": str(Path.home())})
