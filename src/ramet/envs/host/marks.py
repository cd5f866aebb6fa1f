"""Tells the run which call the code host's event loop is in, even once the host is stuck or dead.

Many async calls are in progress at once, but only one is executing. Its number lies in memory that both processes map,
and after it the time for which a blocked loop has only waited.
"""

import asyncio
import mmap
import struct
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

MARK = struct.Struct("q")
WAITED = struct.Struct("d")
MARKS_SIZE = MARK.size + WAITED.size
NO_CALL = -1

call_number: ContextVar[int] = ContextVar("call_number")


class MarkingLoop(asyncio.SelectorEventLoop):
    def __init__(self, file_descriptor: int) -> None:
        super().__init__()
        self._mark = mmap.mmap(file_descriptor, MARKS_SIZE)

    def mark_waited(self, seconds: float) -> None:
        WAITED.pack_into(self._mark, MARK.size, seconds)

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        """Every step of a task comes through here, with that task's context."""
        number = NO_CALL if context is None else context.get(call_number, NO_CALL)
        return super().call_soon(self._run_marked, number, callback, args, context=context)

    def _run_marked(self, number: int, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        MARK.pack_into(self._mark, 0, number)
        try:
            callback(*args)
        finally:
            MARK.pack_into(self._mark, 0, NO_CALL)
