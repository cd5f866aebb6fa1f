"""Where long-running commands run: on this machine, or in the bundles of a Ray placement group.

Ray's client lives in a process of its own, under a keeper. So this one imports no Ray and keeps its signal handlers,
and when it ends in whatever way, that job ends too and Ray frees all that it held.
"""

import asyncio
import json
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from ramet.errors import ConfigError, NotScored, ShardSetupError
from ramet.fleet.gpus import share_out
from ramet.fleet.process import Command, Output, run, running
from ramet.loops import uninterrupted, within
from ramet.web.client import Client
from ramet.web.server import LOOPBACK

NODE_VARIABLE, ADDRESS_VARIABLE, RAY_JOB_VARIABLE = "RAMET_NODE", "RAMET_NODE_ADDRESS", "RAMET_RAY_JOB"
READY = "Ramet's Ray client is at "
GRACE_S = 8
"""Of a placed command, which stops processes of its own that have less."""

_ADVICE = "placement_strategy: LOCAL runs the same instances as processes of this machine"


@dataclass(frozen=True, slots=True)
class Slot:
    cpus: float
    gpus: int


@dataclass(frozen=True, slots=True)
class RayRequest:
    """Without an `address`, a cluster of one node is started. GPUs are taken only from `gpu_nodes`, if given."""

    address: str | None
    namespace: str
    strategy: str
    gpu_nodes: Sequence[str] | None
    timeout_s: float


class Placement(Protocol):
    address: str
    """This machine's, as the slots reach it."""

    async def run(self, slot: str, module: str, variables: Mapping[str, str], output: Output) -> str:
        """Run a Python module in the slot, and say how it has ended. Cancelling stops it, within a bound."""


def command_for(module: str, variables: Mapping[str, str], node: str, address: str) -> Command:
    where = {NODE_VARIABLE: node, ADDRESS_VARIABLE: address}
    return Command([sys.executable, "-P", "-m", module], {**variables, **where}, grace_s=GRACE_S)


class LocalPlacement:
    address = LOOPBACK

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._gpus = share_out({name: slot.gpus for name, slot in slots.items()})

    async def run(self, slot: str, module: str, variables: Mapping[str, str], output: Output) -> str:
        code = await run(command_for(module, {**variables, **self._gpus[slot]}, "local", LOOPBACK), output.write)
        return f"exited with code {code}. {output.tail()}"


@dataclass(slots=True)
class _RayPlacement:
    client: Client
    address: str
    variables: Mapping[str, str]

    async def run(self, slot: str, module: str, variables: Mapping[str, str], output: Output) -> str:
        try:
            request = {"slot": slot, "module": module, "variables": {**self.variables, **variables}}
            ended = (await self.client.post("/run", request)).json()
        except NotScored as error:
            return f"was lost with Ray's client: {error}"
        except asyncio.CancelledError:
            with suppress(NotScored, TimeoutError):
                await uninterrupted(within(3 * GRACE_S, self.client.post("/stop", {"slot": slot})))
            raise
        output.write(ended["lines"])
        return f"{ended['how']}. {output.tail()}"


@asynccontextmanager
async def on_ray(slots: Mapping[str, Slot], request: RayRequest, output: Output) -> AsyncIterator[Placement]:
    """The slots are reserved for as long as the block runs."""
    if request.address is None and request.strategy == "STRICT_SPREAD" and len(slots) > 1:
        raise ShardSetupError(
            f"STRICT_SPREAD needs {len(slots)} nodes, but without ray_head_node_address the cluster is this machine "
            f"alone. {_ADVICE} [placement_failed]"
        )
    if find_spec("ray") is None:
        raise ConfigError(f"env.nemo_gym.shards: they need Ramet's 'ray' extra; or else {_ADVICE}")
    async with AsyncExitStack() as stack:
        token = secrets.token_hex(16)
        job = {
            "token": token,
            "request": asdict(request),
            "slots": {name: asdict(slot) for name, slot in slots.items()},
        }
        variables = {RAY_JOB_VARIABLE: json.dumps(job)}
        if request.address is None:
            variables |= _on_loopback(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-ray-"))))
            variables |= share_out({"the shards": sum(slot.gpus for slot in slots.values())})["the shards"]
        command = replace(command_for("ramet.fleet.ray_client", variables, "", ""), grace_s=3 * GRACE_S)
        url = await _started(command, output, request, stack)
        client = Client(url, "Ray's client", token=token, connections=None, timeout_s=None)
        stack.push_async_callback(client.close)
        try:
            placed = (await client.post("/place", {})).json()
        except NotScored as error:
            raise ShardSetupError(f"{error}. {output.tail()} [placement_failed]") from error
        if "error" in placed:
            raise ShardSetupError(f"{placed['error']}.{'' if request.address else f' {_ADVICE}'} [placement_failed]")
        yield _RayPlacement(client, placed["address"], {} if request.address else {"HOME": str(Path.home())})


def _on_loopback(home: Path) -> dict[str, str]:
    """Ray asks the clouds' metadata services where it runs unless this file exists, even with its reports off."""
    (home / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    return {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


async def _started(command: Command, output: Output, request: RayRequest, stack: AsyncExitStack) -> str:
    url: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def write(lines: list[str]) -> None:
        for line in (line for line in lines if line.startswith(READY)):
            url.set_result(line.removeprefix(READY))
        output.write(line for line in lines if not line.startswith(READY))

    process = await stack.enter_async_context(running(command, write))
    # Starting Ray is no part of the placement, and a short deadline for that must not cut it off.
    waited: list[asyncio.Future[object]] = [url, process.exited]  # type: ignore[list-item]
    await asyncio.wait(waited, timeout=max(request.timeout_s, 120), return_when=asyncio.FIRST_COMPLETED)
    if not url.done():
        what = f"joined at {request.address}" if request.address else "started"
        raise ShardSetupError(f"Ray could not be {what}. {output.tail()} [placement_failed]")
    return url.result()
