"""Pickled messages between two of a run's own processes. Whoever opens one must know who is at the other end."""

import asyncio
import pickle
import struct
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

_HEADER = struct.Struct("!Q")


class Channel:
    """What is sent in one pass of the event loop travels together."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._outbox: list[Any] = []

    def send(self, message: Any) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    async def messages(self) -> AsyncIterator[Any]:
        """Until the other end is gone."""
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                (size,) = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                for message in pickle.loads(await self._reader.readexactly(size)):
                    yield message

    def _flush(self) -> None:
        data, self._outbox = pickle.dumps(self._outbox), []
        if not self.writer.is_closing():
            self.writer.write(_HEADER.pack(len(data)) + data)
