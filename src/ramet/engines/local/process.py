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
from itertools import count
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
from ramet.runtime.http.channel import Channel


class EngineProcess:
    """A `Receiver`."""

    def __init__(self, channel: Channel, process: asyncio.subprocess.Process, folder: str) -> None:
        self.busy_seconds = 0.0
        self._channel = channel
        self._process = process
        self._parcel = Path(folder, "weights.safetensors")
        self._numbers = count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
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
        engine = cls(channel := Channel(*await asyncio.open_connection(sock=ours)), process, folder)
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

    async def chances(self, prompts: Sequence[tuple[int, ...]], token_ids: Sequence[int]) -> list[list[float]]:
        return list(await self._call("chances", prompts, token_ids))

    async def load(self, version: int, weights: Mapping[str, Tensor] | None) -> int:
        if weights is None:
            return int(await self._call("load", version, None))
        try:
            await asyncio.to_thread(
                save_file, {name: each.contiguous() for name, each in weights.items()}, self._parcel
            )
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"cannot hand the weights to the sampler in {self._parcel} (TMPDIR moves it): {error}"
            ) from error
        return int(await self._call("load", version, self._parcel))

    async def _call(self, method: str, *arguments: Any) -> Any:
        if self._failure is not None:
            raise self._failure
        result = self._calls[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._channel.send((number, method, arguments))
        try:
            return await result
        finally:
            del self._calls[number]
            if result.cancelled():
                self._channel.send((number, "cancel", ()))

    async def _listen(self) -> None:
        async for number, value, self.busy_seconds in self._channel.messages():  # noqa: B020
            if (call := self._calls.get(number)) is not None and not call.done():
                call.set_exception(value) if isinstance(value, Exception) else call.set_result(value)
        self._failure = RunError(f"the sampler's process has died, with code {await self._process.wait()}")
        for call in self._calls.values():
            if not call.done():
                call.set_exception(self._failure)


class _Child:
    engine: LocalEngine | None = None

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._jobs: dict[int, asyncio.Task[None]] = {}

    async def serve(self) -> None:
        async for number, method, arguments in self._channel.messages():
            if method != "cancel":
                self._jobs[number] = asyncio.create_task(self._answer(number, method, arguments))
            elif job := self._jobs.pop(number, None):
                job.cancel()

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        value: Any = None
        try:
            if self.engine is None:
                self.engine = await asyncio.to_thread(arguments[0])
            elif method == "load":
                value = await self.engine.load(arguments[0], arguments[1] and load_file(arguments[1]))
            else:
                value = await getattr(self.engine, method)(*arguments)
        except Exception as error:
            value = error if isinstance(error, RametError) else RunError(f"the sampler failed: {describe(error)}")
        self._jobs.pop(number, None)
        self._channel.send((number, value, self.engine.busy_seconds if self.engine else 0.0))


async def _main(descriptor: int, folder: str) -> None:
    await _Child(Channel(*await asyncio.open_connection(sock=socket.socket(fileno=descriptor)))).serve()
    shutil.rmtree(folder, ignore_errors=True)  # The run may have been killed.
    os._exit(0)  # Without waiting for a forward pass.


if __name__ == "__main__":
    collect_old_garbage_rarely()
    # A job scheduler signals every process, and the run may still need this one to finish its step.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    asyncio.run(_main(int(sys.argv[1]), sys.argv[2]))
