"""Calls a user's function without blocking the event loop, and so without holding up sampling.

A function that is not async gets a thread for that call. If the caller gives up, the thread holds no slot, and does not
keep the program from exiting. It may finish and clean up, but is interrupted if it goes on computing.
"""

import asyncio
import ctypes
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from ramet.errors import Outage, Runaway, causes
from ramet.runtime.clock import deadlines_paused

Outcome: TypeAlias = tuple[Any, BaseException | None]
"""The error comes as a result, since asyncio takes no `StopIteration` and would act on a `SystemExit`."""

COMPUTING_SHARE = 0.01
"""A call that used the CPU for more of its time was not just waiting. Forty busy threads each get more than this."""

_WAS_COMPUTING = "ramet_was_computing"
_WATCH_INTERVAL_S = 0.25
_ABANDONED_PROCESSOR_S = 1.0
_THREADS = 40
_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


class Interrupted(BaseException):
    """Nobody waits for the call any more. It is not an `Exception`, so the function's own handlers let it pass."""


async def call(function: Callable[..., Any], *arguments: Any, threads: asyncio.Semaphore | None = None) -> Any:
    if inspect.iscoroutinefunction(function):
        return await result_of((function(*arguments), None))
    slots = threads or _slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_THREADS))
    with deadlines_paused() if slots.locked() else nullcontext():
        await slots.acquire()
    try:
        outcome = await _in_thread(partial(function, *arguments))
    finally:
        slots.release()
    return await result_of(outcome)


@contextmanager
def finding_runaways() -> Iterator[None]:
    """Wraps a timeout. If the call that exceeded it was computing, that is a `Runaway` and not an outage."""
    try:
        yield
    except Outage as error:
        chain = causes(error.__cause__) if error.__cause__ else ()
        if any(getattr(cause, _WAS_COMPUTING, False) for cause in chain):
            raise Runaway(str(error)) from error
        raise


def outcome_of(function: Callable[[], Any]) -> Outcome:
    try:
        return function(), None
    except BaseException as error:
        return None, error


async def result_of(outcome: Outcome) -> Any:
    result, error = outcome
    try:
        if error is not None:
            raise error
        return await result if inspect.isawaitable(result) else result
    except SystemExit as exit:
        # A grader that runs the model's code can meet `exit()` there, which must not end the run.
        raise RuntimeError(f"it called exit({exit.code!r})") from exit


def interrupt(thread: threading.Thread) -> None:
    """Raise `Interrupted` in the thread, as soon as that runs Python code."""
    if thread.ident and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted))


async def _in_thread(function: Callable[[], Any]) -> Outcome:
    outcome: Future[Outcome] = Future()
    outcome.set_running_or_notify_cancel()
    clocks = [time.CLOCK_PROCESS_CPUTIME_ID]

    def run() -> None:
        with suppress(Interrupted):
            if sys.platform == "linux":  # Asked here, since asking for a thread that has ended can crash.
                clocks.append(time.pthread_getcpuclockid(threading.get_ident()))
            outcome.set_result(outcome_of(function))

    thread = threading.Thread(target=copy_context().run, args=(run,), name="ramet-call", daemon=True)
    began = time.monotonic()
    thread.start()
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError as cancelled:
        with suppress(OSError):  # It has just ended.
            if len(clocks) > 1 and time.clock_gettime(clocks[-1]) > COMPUTING_SHARE * (time.monotonic() - began):
                setattr(cancelled, _WAS_COMPUTING, True)
        asyncio.get_running_loop().call_later(_WATCH_INTERVAL_S, _watch, thread, clocks, None)
        raise


def _watch(thread: threading.Thread, clocks: list[int], allowed_s: float | None) -> None:
    """Interrupts again and again, since a bare `except` may catch it. The last of the clocks is the most exact."""
    if not thread.is_alive():
        return
    with suppress(OSError):  # It has just ended.
        used_s = time.clock_gettime(clocks[-1])
        allowed_s = allowed_s or used_s + _ABANDONED_PROCESSOR_S
        if used_s > allowed_s:
            interrupt(thread)
        asyncio.get_running_loop().call_later(_WATCH_INTERVAL_S, _watch, thread, clocks, allowed_s)
