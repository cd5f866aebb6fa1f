"""Calls a user's function without blocking the event loop, and so without holding up sampling.

A function that is not async gets a thread for that call. If the caller gives up, `Interrupted` is raised in that
thread, which takes effect once it runs Python code. Until then it holds no slot, and does not keep the program from
exiting.
"""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from ramet.clock import deadlines_paused

Outcome: TypeAlias = tuple[Any, BaseException | None]
"""The error comes as a result, since asyncio takes no `StopIteration` and would act on a `SystemExit`."""

INTERRUPT_INTERVAL_S = 0.1
_MOST_INTERRUPTS = 100
_THREADS = 40
_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


class Interrupted(BaseException):
    """Nobody waits for the call any more. It is no `Exception`, so that the function's own handlers let it pass."""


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


async def _in_thread(function: Callable[[], Any]) -> Outcome:
    outcome: Future[Outcome] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        with suppress(Interrupted):
            outcome.set_result(outcome_of(function))

    thread = threading.Thread(target=copy_context().run, args=(run,), name="ramet-call", daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        _interrupt(thread, _MOST_INTERRUPTS)
        raise


def _interrupt(thread: threading.Thread, times: int) -> None:
    """More than once, since a bare `except` may catch it."""
    if times and thread.ident and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted))
        asyncio.get_running_loop().call_later(INTERRUPT_INTERVAL_S, _interrupt, thread, times - 1)
