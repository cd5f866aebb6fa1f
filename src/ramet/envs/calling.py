"""Calls a user's function without blocking the event loop, and so without holding up sampling."""

import inspect
from collections.abc import Callable
from typing import Any

import anyio.to_thread


async def call(function: Callable[..., Any], *arguments: Any, threads: anyio.CapacityLimiter | None = None) -> Any:
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        result = await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True, limiter=threads)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as exit:
        # A grader that runs the model's code can meet `exit()` there, which must not end the run.
        raise RuntimeError(f"it called exit({exit.code!r})") from exit
