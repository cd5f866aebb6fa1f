"""Calls the code that scores in the code host, and ends each call at its deadline.

Functions that are not async take turns on the main thread. Only there can a signal interrupt a regular expression or a
tower of powers, which leaves the module's state whole. And with one call at a time, a crash has one suspect. A call
that waits or takes long holds nobody up, since those behind it then get threads of their own.

Async code may count on the thread that loaded it. If there is any, the event loop keeps the main thread, and the calls
take their turns on others.
"""

import asyncio
import inspect
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from ramet.envs.calling import COMPUTING_SHARE, Interrupted, Outcome, call, interrupt, outcome_of, result_of
from ramet.envs.host.wire import Limit
from ramet.errors import Outage, Runaway

_TICK_S = 0.01
_STALLED_TICKS = 3
_IDLE_SHARE = 0.1
_UNWINDING_S = 1.0
_ALARM_INTERVAL_S = 0.02
"""An interrupt comes again, since a bare `except` may catch it, and C code may raise another error in its place."""


class _Job:
    """One call, whose deadline runs from the moment that it has a thread."""

    def __init__(self, function: Callable[[], Any], timeout_s: float, announce: Callable[[], None]) -> None:
        self.timeout_s = timeout_s
        self.was_interrupted = False
        self.ended: Future[float] = Future()
        """Its result is the CPU time that the call took."""
        self.ended.set_running_or_notify_cancel()
        self._function = function
        self._announce = announce
        self._began: float | None = None
        self._thread: threading.Thread | None = None
        """Set only while the call runs."""

    def seconds_left(self) -> float:
        return self.timeout_s - (0 if self._began is None else time.monotonic() - self._began)

    def run(self) -> Any:
        self._announce()
        self._began = time.monotonic()
        before = time.thread_time()
        try:
            self._thread = threading.current_thread()
            return self._function()
        finally:
            self._thread = None
            self.ended.set_result(time.thread_time() - before)

    def run_under_alarm(self) -> Any:
        signal.signal(signal.SIGALRM, self._on_alarm)
        signal.setitimer(signal.ITIMER_REAL, self.timeout_s, _ALARM_INTERVAL_S)
        try:
            return self.run()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def interrupt(self) -> None:
        """The main thread has its alarm for that."""
        thread = self._thread
        if thread is not None and thread is not threading.main_thread():
            interrupt(thread)

    def _on_alarm(self, *_: object) -> None:
        is_cleaning_up = isinstance(sys.exception(), Interrupted) and self.seconds_left() > -_UNWINDING_S / 2
        if self._thread is not None and not is_cleaning_up:
            self.was_interrupted = True
            raise Interrupted


class Scorer:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.has_async_code = False
        self._loop = loop
        self._lock = _YieldingLock(loop)
        self._main_jobs: SimpleQueue[tuple[_Job, Future[Outcome]] | None] = SimpleQueue()
        self._has_main_thread = False

    def run_loop(self) -> None:
        """On the main thread, until `stop_loop`."""
        self._loop.run_forever()
        if not self._has_main_thread:
            return
        threading.Thread(target=self._run_loop_aside, name="ramet-loop", daemon=True).start()
        for job, outcome in iter(self._main_jobs.get, None):
            outcome.set_result(outcome_of(job.run_under_alarm))

    def stop_loop(self) -> None:
        self._main_jobs.put(None)
        self._loop.stop()

    async def score(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], limit: Limit, announce: Callable[[], None]
    ) -> Any:
        job = _Job(lambda: function(*arguments), limit.seconds, announce)
        if inspect.iscoroutinefunction(function):
            return await _bounded(job, _awaited(job), limit)
        if not await self._lock.acquire():
            return await _bounded(job, call(job.run), limit)
        try:
            return await _bounded(job, call(job.run) if self.has_async_code else self._on_main_thread(job), limit)
        finally:
            if job.ended.done() or self.has_async_code:
                self._lock.release()
            else:
                job.ended.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._lock.release))

    async def _on_main_thread(self, job: _Job) -> Any:
        if not self._has_main_thread:
            self._has_main_thread = True
            self._loop.stop()
        outcome: Future[Outcome] = Future()
        outcome.set_running_or_notify_cancel()
        self._main_jobs.put((job, outcome))
        return await result_of(await asyncio.wrap_future(outcome))

    def _run_loop_aside(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            self._main_jobs.put(None)


async def _awaited(job: _Job) -> Any:
    return await result_of(outcome_of(job.run))


async def _bounded(job: _Job, running: Coroutine[Any, Any, Any], limit: Limit) -> Any:
    task = asyncio.create_task(running)
    try:
        while not task.done() and job.seconds_left() > 0:
            await asyncio.wait([task], timeout=job.seconds_left())
    finally:
        is_late = task.cancel()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Or asyncio would log it as unread.
    # A function may catch the interrupt, and return a reward that is not the answer's.
    if is_late or job.was_interrupted:
        await _give_up(job, limit)
    return task.result()


async def _give_up(job: _Job, limit: Limit) -> NoReturn:
    """A call that computed would do so again. One that waited may have met an outage."""
    job.interrupt()
    with suppress(TimeoutError):
        async with asyncio.timeout(_UNWINDING_S):
            if await asyncio.wrap_future(job.ended) > COMPUTING_SHARE * job.timeout_s:
                raise Runaway(limit.complaint)
    raise Outage(limit.complaint)


class _YieldingLock:
    """A lock that turns its waiters away while its holder takes long, or while holder after holder only waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: deque[asyncio.Future[bool]] = deque()
        self._is_taken = False
        self._turn = 0
        self._stalled_ticks = 0
        self._timer: asyncio.TimerHandle | None = None

    async def acquire(self) -> bool:
        if not self._is_taken:
            self._is_taken = True
            return True
        if self._stalled_ticks >= _STALLED_TICKS:
            return False
        waiter: asyncio.Future[bool] = self._loop.create_future()
        self._waiters.append(waiter)
        if self._timer is None:
            self._watch()
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and waiter.result():
                self.release()
            raise

    def release(self) -> None:
        self._turn += 1
        while self._waiters:
            waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(True)
                return
        self._is_taken = False
        self._stalled_ticks = 0

    def _watch(self) -> None:
        self._timer = self._loop.call_later(_TICK_S, self._tick, self._turn, time.process_time())

    def _tick(self, turn: int, processor_time: float) -> None:
        """Ticks are counted and not timed, since none comes while a call holds the interpreter's lock."""
        self._timer = None
        if not self._waiters:
            return
        is_idle = time.process_time() - processor_time < _IDLE_SHARE * _TICK_S
        self._stalled_ticks = self._stalled_ticks + 1 if is_idle or turn == self._turn else 0
        if self._stalled_ticks < _STALLED_TICKS:
            self._watch()
            return
        while self._waiters:
            waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(False)
