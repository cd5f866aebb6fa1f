"""Follows files of lines that a run adds to, cuts back, replaces or deletes while they are read."""

import time
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from ramet.errors import BadInput
from ramet.runtime.encoding import loads

SERIALS = count(time.time_ns() // 1000)
"""They rise across restarts too, so a page that was left open never takes new records for ones it has."""

_ENDING_BYTES = 4096
_PAGE_LINES = 20_000


class Stamp(NamedTuple):
    inode: int = 0
    size: int = 0
    changed_ns: int = 0


def stamp_of(path: Path) -> Stamp:
    try:
        found = path.stat()
    except OSError:
        return Stamp()
    return Stamp(found.st_ino, found.st_size, found.st_mtime_ns)


def read_span(path: Path, start: int, end: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)
    except OSError:
        return b""


class Tail:
    """Gives each whole line once. `generation` changes when the lines given so far are no longer the file's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.generation = next(SERIALS)
        self.has_more = False
        self._stamp = Stamp()
        self._offset = 0
        self._ending = b""

    def was_rewritten(self) -> bool:
        """Look at the file again, and start over if so."""
        before, self._stamp = self._stamp, stamp_of(self.path)
        if self._stamp == before:
            return False
        self.has_more = True
        # A resumed run can cut a file and grow it again between two looks, so its size alone does not tell.
        grew = self._stamp.inode == before.inode and self._stamp.size > before.size
        if not self._offset or (grew and self._read_ending() == self._ending):
            return False
        self.generation = next(SERIALS)
        self._offset = 0
        return True

    def lines(self) -> Generator[tuple[int, bytes], None, None]:
        """The new lines and their offsets. One that is torn waits for its end."""
        if not self.has_more:
            return
        try:
            with suppress(OSError), self.path.open("rb", buffering=1 << 18) as file:
                file.seek(self._offset)
                while (line := file.readline()).endswith(b"\n"):
                    self._offset += len(line)
                    yield self._offset - len(line), line
            self.has_more = False
        finally:
            self._ending = self._read_ending()

    def _read_ending(self) -> bytes:
        return read_span(self.path, max(0, self._offset - _ENDING_BYTES), self._offset)


class Records:
    """The metrics or the ledger. `damaged` counts the lines that are no record of a step."""

    def __init__(self, path: Path) -> None:
        self.lines: list[dict[str, Any]] = []
        self.damaged = 0
        self._tail = Tail(path)

    def read(self, limit: int | None = None) -> None:
        if self._tail.was_rewritten():
            self.lines = []
            self.damaged = 0
        with closing(self._tail.lines()) as lines:
            for _, text in islice(lines, limit):
                line = parsed(text)
                if isinstance(line, dict) and isinstance(line.get("step"), int):
                    self.lines.append(line)
                elif text.strip():
                    self.damaged += 1

    def since(self, generation: int = 0, start: int = 0, limit: int | None = _PAGE_LINES) -> dict[str, Any]:
        """The lines that a reader lacks who has `start` of that generation, as a table."""
        self.read(limit)
        start = start if generation == self._tail.generation else 0
        lines = self.lines[start : limit and start + limit]
        columns = list({name: None for line in lines for name in line})
        return {
            "generation": self._tail.generation,
            "start": start,
            "columns": columns,
            "rows": [list(map(line.get, columns)) for line in lines],
            "damaged": self.damaged,
            "more": self._tail.has_more or start + len(lines) < len(self.lines),
        }


def parsed(text: bytes) -> Any:
    try:
        return loads(text)
    except BadInput:
        return None
