"""What a program in a workspace has written, in bounded memory."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

MAX_OUTPUT_BYTES = 32 << 20

_LONGEST_CHARACTER = 4


class Capture(asyncio.Protocol):
    """Keeps the start and the end of a stream, `limit` characters in all."""

    def __init__(self, limit: int, on_flood: Callable[[], None]) -> None:
        self.ended = asyncio.Event()
        self.size = 0
        self._limit = limit
        self._on_flood = on_flood
        self._kept = bytearray()

    @asynccontextmanager
    async def pipe(self) -> AsyncIterator[int]:
        """The end to write to, which the caller closes. It is read from during the block."""
        reading, writing = os.pipe()
        os.fchmod(writing, 0o666)  # So that another user can open /dev/stdout.
        loop = asyncio.get_running_loop()
        try:
            transport, _ = await loop.connect_read_pipe(lambda: self, os.fdopen(reading, "rb", buffering=0))
        except BaseException:
            os.close(writing)
            raise
        try:
            yield writing
        finally:
            transport.close()

    def data_received(self, data: bytes) -> None:
        self.size += len(data)
        self._kept += data
        each_end = self._limit * _LONGEST_CHARACTER
        del self._kept[each_end:-each_end]
        if self.size > MAX_OUTPUT_BYTES:
            self._on_flood()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def text(self) -> str:
        text = self._kept.decode(errors="replace")
        if len(text) <= self._limit:
            return text
        half = self._limit // 2
        return f"{text[:half]}\n[... the middle of {self.size} bytes is left out ...]\n{text[-half:]}"


@dataclass(frozen=True, slots=True)
class Outcome:
    status: int
    output: str
    errors: str
    """Empty unless standard error was kept apart."""
    exceeded: Literal["time", "output"] | None

    @property
    def ending(self) -> str:
        """How it failed, in words."""
        if self.exceeded:
            return f"was stopped at the {self.exceeded} limit"
        if self.status - 128 in signal.valid_signals():
            return f"exited with status {self.status} ({signal.strsignal(self.status - 128)})"
        return f"exited with status {self.status}"
