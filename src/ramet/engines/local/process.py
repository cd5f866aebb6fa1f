"""The local engine in a child process, which has an interpreter of its own and ends when its socket closes.

Calls go over that private socket. Those of one pass of the event loop travel together, and so are admitted together.
"""

import asyncio
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ramet.engines.base import Request
from ramet.engines.local.engine import LocalEngine
from ramet.errors import RametError, RunError, describe
from ramet.records import Turn
from ramet.runtime.garbage import collect_old_garbage_rarely
from ramet.runtime.processes.rpc import Caller, Channel, serve_calls


class EngineProcess:
    """Stands in for the `LocalEngine` in the child."""

    def __init__(self, channel: Channel, process: asyncio.subprocess.Process, folder: str) -> None:
        self.busy_seconds = 0.0
        self._caller = Caller(channel)
        self._process = process
        self._weights_file = Path(folder, "weights.safetensors")
        self._failure: RunError | None = None

    @classmethod
    @asynccontextmanager
    async def running(cls, build: Callable[[], LocalEngine]) -> AsyncIterator[Self]:
        """`build` is called in the child, so it must be picklable."""
        ours, theirs = socket.socketpair()
        folder = tempfile.mkdtemp(prefix="ramet-weights-")
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, str(theirs.fileno()), folder),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        channel = Channel(*await asyncio.open_connection(sock=ours))
        engine = cls(channel, process, folder)
        listening = asyncio.create_task(engine._listen())
        try:
            await engine._call("build", build)
            yield engine
        finally:
            channel.writer.close()
            with suppress(ProcessLookupError):
                process.kill()
            await listening
            shutil.rmtree(folder, ignore_errors=True)

    async def generate(self, request: Request) -> Turn:
        turn: Turn = await self._call("generate", request)
        return turn

    async def next_token_probs(self, prompts: Sequence[tuple[int, ...]], token_ids: Sequence[int]) -> list[list[float]]:
        return list(await self._call("next_token_probs", prompts, token_ids))

    async def load(self, version: int, weights: Mapping[str, Tensor] | None) -> int:
        if weights is None:
            return int(await self._call("load", version, None))
        path = self._weights_file
        try:
            await asyncio.to_thread(save_file, {name: each.contiguous() for name, each in weights.items()}, path)
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot hand the weights to the sampler in {path} (TMPDIR moves it): {error}") from error
        return int(await self._call("load", version, path))

    async def _call(self, method: str, *arguments: Any) -> Any:
        answer = self._failure or await self._caller.call((method, arguments))
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _listen(self) -> None:
        async for _, busy_seconds in self._caller.listen():
            self.busy_seconds = busy_seconds
        self._failure = RunError(f"the sampler's process has died, with code {await self._process.wait()}")
        self._caller.fail_pending(self._failure)


async def _main(descriptor: int, folder: str) -> None:
    engine: LocalEngine | None = None

    async def handle(request: tuple[str, tuple[Any, ...]]) -> Any:
        nonlocal engine
        method, arguments = request
        try:
            if engine is None:
                engine = await asyncio.to_thread(*arguments)
                return None
            if method == "load":
                version, path = arguments
                return await engine.load(version, path and load_file(path))
            return await getattr(engine, method)(*arguments)
        except Exception as error:
            return error if isinstance(error, RametError) else RunError(f"the sampler failed: {describe(error)}")

    channel = Channel(*await asyncio.open_connection(sock=socket.socket(fileno=descriptor)))
    await serve_calls(channel, handle, lambda: engine.busy_seconds if engine else 0.0)
    shutil.rmtree(folder, ignore_errors=True)  # The run may have been killed.
    os._exit(0)  # Without waiting for a forward pass.


if __name__ == "__main__":
    collect_old_garbage_rarely()
    # A job scheduler signals every process, and the run may still need this one to finish its step.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    asyncio.run(_main(int(sys.argv[1]), sys.argv[2]))
