"""Running coroutines: from code that is not async, and side by side."""

import asyncio
import os
import signal
import stat
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from ramet.errors import Terminated

T = TypeVar("T")

_TERMINATING = signal.SIGTERM, signal.SIGHUP


def run_async(run: Coroutine[Any, Any, T]) -> T:
    """Run to the end, in a thread of its own if this one has an event loop already, as a notebook's has."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(run)
    return asyncio.run(run)


async def until_terminated(run: Coroutine[Any, Any, T]) -> T:
    """SIGTERM and SIGHUP cancel the coroutine, as Ctrl-C does. Once it has wound up, the program exits as they ask."""
    if threading.current_thread() is not threading.main_thread():
        return await run
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    received: list[int] = []
    handled = [number for number in _TERMINATING if signal.getsignal(number) == signal.SIG_DFL]

    def terminate(number: int) -> None:
        if number == signal.SIGHUP:
            _leave_terminal()
        if task is not None and not received:
            received.append(number)
            task.cancel()

    for number in handled:
        loop.add_signal_handler(number, terminate, number)
    _spare_forks()
    try:
        return await run
    except asyncio.CancelledError:
        if received:
            raise Terminated(received[0]) from None
        raise
    finally:
        for number in handled:
            loop.remove_signal_handler(number)


def stop_signal() -> asyncio.Event:
    """From now on, SIGINT and SIGTERM only set this event."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    return stopped


@cache
def _spare_forks() -> None:
    """A fork would pass its own signals on to this process's event loop, as when `multiprocessing` ends a pool."""

    def reset() -> None:
        if signal.set_wakeup_fd(-1) != -1:
            for number in _TERMINATING:
                signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=reset)


def _leave_terminal() -> None:
    """After a hang-up, writing to the terminal, or to a pipe whose reader has ended with it, would raise."""
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor in (1, 2):
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere.fileno(), descriptor)


def _run_in_thread(run: Coroutine[Any, Any, T]) -> T:
    loop = asyncio.new_event_loop()
    task = loop.create_task(run)

    def drive() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.get_loop().run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(drive).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise


async def all_of(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """The jobs' results in order. Unlike with `gather`, the first to raise cancels the others."""
    running = list(map(asyncio.ensure_future, jobs))
    try:
        return await asyncio.gather(*running)
    except BaseException:
        await cancel(running)
        raise


async def as_finished(jobs: Iterable[Awaitable[T]], limit: int) -> AsyncGenerator[T, None]:
    """The jobs' results as they finish. At most `limit` run at once, and the next is made only when it can start."""
    waiting = iter(jobs)
    running: set[asyncio.Future[T]] = set()
    finished: asyncio.Queue[asyncio.Future[T]] = asyncio.Queue()
    try:
        while True:
            for started in map(asyncio.ensure_future, islice(waiting, limit - len(running))):
                running.add(started)
                started.add_done_callback(finished.put_nowait)
            if not running:
                return
            job = await finished.get()
            running.remove(job)
            yield job.result()
    finally:
        await cancel(running)


async def cancel(jobs: Iterable["asyncio.Future[Any]"]) -> None:
    """Cancel the jobs, and wait until they have ended."""
    jobs = list(jobs)
    for job in jobs:
        job.cancel()
    await asyncio.gather(*jobs, return_exceptions=True)


async def uninterrupted(job: Coroutine[Any, Any, T], on_cancel: Callable[[], None] = lambda: None) -> T:
    """If the caller is cancelled, the job is still finished before that takes effect."""
    task = asyncio.ensure_future(job)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    result = task.result()
    if cancelled is not None:
        raise cancelled
    return result


async def within(seconds: float, job: Awaitable[T]) -> T:
    """Raises `TimeoutError`. Python 3.11's `wait_for` loses a cancellation that comes just as its job ends."""
    async with asyncio.timeout(seconds):
        return await job
