"""A Ray job in a process of its own, which the run calls over loopback.

That process runs under a keeper. So the run imports no Ray and keeps its signal handlers, and when it ends in whatever
way, the job ends too and Ray frees all that it held.
"""

import asyncio
import logging
import secrets
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import web

from ramet.errors import RunError
from ramet.runtime.gpus import share_out
from ramet.runtime.http.client import Client
from ramet.runtime.http.server import serving
from ramet.runtime.processes.child import Command, Output, running
from ramet.runtime.processes.jobs import job_variable

_READY = "Ramet's Ray client is at "
_GRACE_S = 24


class NotPlaced(RunError):
    """Ray cannot be reached, or has no room."""


@asynccontextmanager
async def ray_job(
    module: str, job: Mapping[str, Any], address: str | None, timeout_s: float, output: Output, gpus: int = 0
) -> AsyncIterator[Client]:
    """Run the module, which calls `serve_job` with the `token` of its `given_job`. Without an `address`, the cluster
    that it starts stays on loopback and sees `gpus` of this machine's GPUs."""
    async with AsyncExitStack() as stack:
        token = secrets.token_hex(16)
        variables = job_variable({**job, "token": token})
        if address is None:
            variables |= _on_loopback(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-ray-"))))
            variables |= share_out({"the Ray cluster": gpus})["the Ray cluster"]
        url: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def write(lines: list[str]) -> None:
            for line in (line for line in lines if line.startswith(_READY)):
                url.set_result(line.removeprefix(_READY))
            output.write(line for line in lines if not line.startswith(_READY))

        command = Command([sys.executable, "-P", "-m", module], variables, grace_s=_GRACE_S)
        process = await stack.enter_async_context(running(command, write))
        # Starting Ray is no part of a placement, and a short deadline for that must not cut it off.
        waited: list[asyncio.Future[Any]] = [url, process.exited]
        await asyncio.wait(waited, timeout=max(timeout_s, 120), return_when=asyncio.FIRST_COMPLETED)
        if not url.done():
            raise NotPlaced(f"Ray could not be {f'joined at {address}' if address else 'started'}. {output.tail()}")
        client = Client(url.result(), "Ray's client", token=token, connections=None, timeout_s=None)
        stack.push_async_callback(client.close)
        yield client


def init_options(address: str | None) -> dict[str, Any]:
    """For `ray.init` in the job's process. A cluster of its own is kept small."""
    own = {} if address else {"include_dashboard": False, "object_store_memory": 100 << 20}
    return {"address": address or "local", "logging_level": logging.WARNING, **own}


async def serve_job(routes: Iterable[web.RouteDef], token: str) -> None:
    """Answer the run until the process is told to stop."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with serving(routes, token=token) as url:
        print(f"{_READY}{url}", flush=True)
        await stopped.wait()


def _on_loopback(home: Path) -> dict[str, str]:
    """Ray asks the clouds' metadata services where it runs unless this file exists, even with its reports off."""
    (home / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    return {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
