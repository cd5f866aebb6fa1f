"""Where each group lies in a run's rollout files. The index is built in time slices, so the page never waits long."""

import os
import re
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from ramet.report.viewer.summary import Summary, read_line
from ramet.report.viewer.tail import SERIALS, Tail, read_span

SLICE_S = 0.15

_FILE_NAME = re.compile(r"(train|validation)_(\d+)\.jsonl")
_PAGE_GROUPS = 5000


@dataclass(slots=True)
class _File:
    split: str
    step: int
    tail: Tail
    groups: dict[str, Summary] = field(default_factory=dict)
    damaged: int = 0


class Index:
    """Announces each group under a serial number, and again under a new one if it gains rollouts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, _File] = {}
        self._announced: list[tuple[int, Summary]] = []

    def since(self, after: int = 0, near: int | None = None, *, whole: bool = False) -> dict[str, Any]:
        """The groups announced after that serial. Files are read from the step `near` outwards, or the newest first."""
        self._look()
        deadline = None if whole else time.monotonic() + SLICE_S
        waiting = [file for file in self._files.values() if file.tail.has_more]
        for file in sorted(waiting, key=lambda file: -file.step if near is None else abs(file.step - near)):
            if not self._read(file, deadline):
                break
        page = list(islice(self.announced_after(after), None if whole else _PAGE_GROUPS))
        unread = sum(file.tail.has_more for file in waiting)
        return {
            "files": [[name, file.tail.generation, file.split, file.step] for name, file in self._files.items()],
            "groups": [group.row() for _, group in page],
            "after": page[-1][0] if page else after,
            "unread": unread,
            "damaged": sum(file.damaged for file in self._files.values()),
            "more": bool(unread or (page and page[-1] is not self._announced[-1])),
        }

    def announced_after(self, serial: int) -> Iterator[tuple[int, Summary]]:
        start = bisect_right(self._announced, serial, key=lambda entry: entry[0])
        return islice(self._announced, start, None)

    def find(self, name: str, group_id: str) -> Summary | None:
        self._look()
        file = self._files.get(name)
        if file is None:
            return None
        # The last group that was read may go on in the lines after it.
        while file.tail.has_more and (group_id not in file.groups or group_id == next(reversed(file.groups))):
            self._read(file, time.monotonic() + SLICE_S)
        return file.groups.get(group_id)

    def generation_of(self, group: Summary) -> int:
        return self._files[group.file].tail.generation

    def bytes_of(self, group: Summary) -> bytes:
        return read_span(self._folder / group.file, group.start, group.end)

    def _look(self) -> None:
        names: list[str] = []
        with suppress(OSError), os.scandir(self._folder) as entries:
            names = [entry.name for entry in entries]
        for name in set(names) - self._files.keys():
            found = _FILE_NAME.fullmatch(name)
            if found:
                self._files[name] = _File(found[1], int(found[2]), Tail(self._folder / name))
        gone = self._files.keys() - set(names)
        for name in gone:
            del self._files[name]
        for name, file in self._files.items():
            if file.tail.was_rewritten():
                file.groups = {}
                file.damaged = 0
                gone.add(name)
        if gone:
            self._announced = [entry for entry in self._announced if entry[1].file not in gone]

    def _read(self, file: _File, deadline: float | None) -> bool:
        """Whether there is time left."""
        group = None
        with closing(file.tail.lines()) as lines:
            for start, text in lines:
                try:
                    line = read_line(text)
                    own = file.groups.get(line.group_id) or Summary.opened_by(line, file.tail.path.name, start)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    file.damaged += bool(text.strip())
                    continue
                own.add(line, start + len(text))
                if own is not group:
                    group = file.groups[line.group_id] = own
                    self._announced.append((next(SERIALS), group))
                if deadline is not None and time.monotonic() > deadline:
                    return False
        return True
