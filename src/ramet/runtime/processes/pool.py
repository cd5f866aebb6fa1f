"""Runs functions in worker processes, so that a call that runs away can be killed from anywhere.

A worker's own alarm kills it at the deadline, in whatever C code it is stuck and even if this process is gone. Loading
a function does not count against the deadline. A new worker takes the place of a dead one.
"""

import asyncio
import os
import pickle
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ramet.errors import NotScored, Outage, RewardRaised
from ramet.runtime.cores import usable_cores
from ramet.runtime.coroutines import within
from ramet.runtime.processes.rpc import read_pickle

_LOADING_TIMEOUT_S = 120


class TimedOut(NotScored):
    pass


class Died(Outage):
    pass


class WorkerPool:
    """Each worker calls `function`, which is `module:name` or `file.py:name`. They start as they are needed."""

    def __init__(self, function: str, timeout_s: float) -> None:
        self._function = function
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(min(usable_cores(), 8))
        self._idle: list[asyncio.subprocess.Process] = []

    async def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Raises `TimedOut` at the deadline, `Died` if its worker does, and else `Outage` or `RewardRaised`."""
        async with self._slots:
            self._idle = [worker for worker in self._idle if worker.returncode is None]
            worker = self._idle.pop() if self._idle else await self._spawn()
            try:
                async with asyncio.timeout(_LOADING_TIMEOUT_S + self._timeout_s):
                    result, failure = await _exchange(worker, (arguments, keywords))
            except (asyncio.IncompleteReadError, ConnectionError, TimeoutError) as error:
                code = await _end(worker, wait_s=1)
                if code == -signal.SIGALRM or isinstance(error, TimeoutError):
                    raise TimedOut(f"{self._function} was killed at its deadline of {self._timeout_s:g} s") from error
                raise Died(f"the process that ran {self._function} died with code {code}") from error
            except BaseException:
                await _end(worker)
                raise
            self._idle.append(worker)
        if failure is None:
            return result
        is_outage, message, traceback = failure
        raise Outage(message) if is_outage else RewardRaised(message, traceback)

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*map(_end, idle))

    async def _spawn(self) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", Path(__file__).with_name("pool_worker.py"), self._function, str(self._timeout_s)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"RAMET_WORKER_PATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )


async def _exchange(worker: asyncio.subprocess.Process, request: object) -> Any:
    assert worker.stdin is not None and worker.stdout is not None
    worker.stdin.write(pickle.dumps(request))
    await worker.stdin.drain()
    return await read_pickle(worker.stdout)


async def _end(worker: asyncio.subprocess.Process, wait_s: float = 0) -> int:
    """Kill the worker, and whatever it has started."""
    with suppress(TimeoutError):
        await within(wait_s, worker.wait())
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)
    return await worker.wait()
