"""A Ray job in a process of its own, which the run calls over loopback.

That process runs under a reaper. So the run imports no Ray and keeps its signal handlers, and when it ends in whatever
way, the job ends too and Ray frees all that it held.
"""

import asyncio
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from ramet.errors import RunError
from ramet.runtime.gpus import share_out
from ramet.runtime.http.client import Client
from ramet.runtime.processes.child import Command, Output, running
from ramet.runtime.processes.jobs import job_variable

READY = "Ramet's Ray client is at "
_GRACE_S = 24


class NotPlaced(RunError):
    """Ray cannot be reached, or has no room."""


@asynccontextmanager
async def ray_job(
    module: str, job: Mapping[str, Any], address: str | None, timeout_s: float, output: Output, gpus: int = 0
) -> AsyncIterator[Client]:
    """Run the module, which calls `drive`. Without an `address`, it starts a cluster on loopback with `gpus` GPUs."""
    async with AsyncExitStack() as stack:
        token = secrets.token_hex(16)
        variables = job_variable({**job, "address": address, "token": token})
        if address is None:
            variables |= _on_loopback(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-ray-"))))
            variables |= share_out({"the Ray cluster": gpus})["the Ray cluster"]
        url: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def write(lines: list[str]) -> None:
            for line in lines:
                if line.startswith(READY):
                    url.set_result(line.removeprefix(READY))
            output.write(line for line in lines if not line.startswith(READY))

        command = Command([sys.executable, "-P", "-m", module], variables, grace_s=_GRACE_S)
        process = await stack.enter_async_context(running(command, write))
        # Starting Ray is no part of a placement, and a short deadline for that must not cut it off.
        waited: list[asyncio.Future[Any]] = [url, process.exited]
        await asyncio.wait(waited, timeout=max(timeout_s, 120), return_when=asyncio.FIRST_COMPLETED)
        if not url.done():
            action = f"joined at {address}" if address else "started"
            raise NotPlaced(f"Ray could not be {action}. {output.tail()}")
        client = Client(url.result(), "Ray's client", token=token, connections=None, timeout_s=None)
        stack.push_async_callback(client.close)
        yield client


def _on_loopback(home: Path) -> dict[str, str]:
    """Ray asks the clouds' metadata services where it runs unless this file exists, even with its reports off."""
    (home / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    return {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
