"""A source's rows, checked once and then kept on disk."""

import pickle
import tempfile
import zlib
from array import array
from collections.abc import Callable, Mapping

from ramet.data.readers import read
from ramet.data.rows import prompt_of, route, with_columns
from ramet.data.settings import SourceSettings
from ramet.errors import BadInput, ConfigError
from ramet.records import Row, Task

_SHOWN_PROBLEMS = 5


class Table:
    """Gives any row of a source by its index, at 8 bytes of memory for each.

    Every row is checked up front, so that none can stop a run hours in, and is copied to an unnamed temporary file, so
    that a source that changes meanwhile does not change the run. Raises `ConfigError` with the bad rows' places.
    `names` leads from each name that a row may use to its environment, which `check` asks about the row.
    """

    def __init__(
        self,
        source: SourceSettings,
        names: Mapping[str, str],
        check: Callable[[str, Row], None] | None = None,
        repeats: int = 1,
    ) -> None:
        self.source = source
        self.checksum = 0
        self._names = names
        self._check = check
        self._repeats = repeats
        self._offsets = array("q", [0])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        if problems := self._fill():
            self.close()
            raise ConfigError(*problems)

    def __len__(self) -> int:
        return (len(self._offsets) - 1) * self._repeats

    def task(self, index: int, group_id: str, epoch: int = 0) -> Task:
        self._file.seek(self._offsets[index // self._repeats])
        row = pickle.load(self._file)
        prompt = prompt_of(row, self.source.system_prompt)
        return Task(group_id, self._route(row), prompt, row, self.source.name, index, epoch)

    def close(self) -> None:
        self._file.close()

    def _route(self, row: Row) -> str:
        return route({"task_source": self.source.env} if self.source.env else row, self._names)

    def _fill(self) -> list[str]:
        where = self.source.name if self.source.vf else self.source.path or self.source.name
        problems, bad_rows = [], 0
        try:
            unit, rows = read(self.source)
            for place, row in rows:
                try:
                    self._append(row)
                except BadInput as problem:
                    bad_rows += 1
                    if bad_rows <= _SHOWN_PROBLEMS:
                        problems.append(f"{where}, {unit} {place}: {problem}")
        except BadInput as problem:
            problems.append(f"{where}: {problem}")
        if bad_rows > _SHOWN_PROBLEMS:
            problems.append(f"{where}: {bad_rows - _SHOWN_PROBLEMS:,} more rows are bad")
        return problems or ([] if len(self) else [f"{where}: there are no rows"])

    def _append(self, raw: object) -> None:
        if isinstance(raw, BadInput):
            raise raw
        row = with_columns(raw, self.source.columns)
        prompt_of(row)
        environment = self._route(row)
        if self._check is not None:
            self._check(environment, row)
        self.checksum = zlib.crc32(ascii(row).encode(), self.checksum)
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(row)))
