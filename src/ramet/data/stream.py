"""The order in which training rows are drawn."""

from bisect import bisect
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ramet.data.sampler import Sampler
from ramet.data.table import Table
from ramet.errors import ConfigError
from ramet.records import PromptGroupRecord, Row, Task
from ramet.rewards.group import Group
from ramet.runtime.hooks import Hook


@dataclass
class _Cursor:
    table: Table
    weight: float
    left_out: list[int]
    """In ascending order."""
    first: int
    """The index of its first row among those of all tables."""
    drawn: int = 0
    mixed_from: int = 0
    """How many had been drawn when the weights last changed."""
    orders: dict[int, NDArray[Any]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.table) - len(self.left_out)

    def row(self, place: int) -> int:
        """The table's index of the row that has this place among those that are drawn."""
        return place + bisect(range(len(self.left_out)), place, key=lambda number: self.left_out[number] - number)


class _Rows(Sequence[Row]):
    """The rows that may be drawn, table after table, as a sampler sees them. Each is read when it is asked for."""

    def __init__(self, cursors: Sequence[_Cursor]) -> None:
        self._cursors = cursors
        self.sources = [
            SimpleNamespace(
                name=each.table.source.name, weight=each.weight, indices=range(each.first, each.first + each.size)
            )
            for each in cursors
        ]

    def __len__(self) -> int:
        return sum(cursor.size for cursor in self._cursors)

    def __getitem__(self, index: Any) -> Any:
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[each] for each in found]
        number, place = _locate(self._cursors, found)
        return self._cursors[number].table.task(self._cursors[number].row(place), "").row


def _locate(cursors: Sequence[_Cursor], index: int) -> tuple[int, int]:
    """The table of a sampler's index, and the row's place in it."""
    number = bisect(cursors, index, key=lambda cursor: cursor.first) - 1
    return number, index - cursors[number].first


class TaskStream:
    """Mixes tables by weight. Each table has epochs of its own, and the run's epoch is the total number of rows.

    The counts of rows drawn from each table determine all later draws, unless a `sampler` chooses them. A task is open
    until it is settled, and a restored stream replays the open ones first.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        seed: int,
        shuffle: bool,
        max_epochs: int | None,
        left_out: Sequence[list[int]] = (),
        sampler: Hook | None = None,
    ) -> None:
        """`left_out` has the indices of each table's rows that are never drawn."""
        self.tables = tables
        self.left_out = list(left_out) if len(left_out) == len(tables) else [[] for _ in tables]
        weighted = any(table.source.weight is not None for table in tables)
        self._cursors: list[_Cursor] = []
        for table, omitted in zip(tables, self.left_out, strict=True):
            weight = (table.source.weight or 1) if weighted else len(table) - len(omitted)
            self._cursors.append(_Cursor(table, weight, omitted, sum(cursor.size for cursor in self._cursors)))
        self._seed = seed if shuffle else None
        self._open: dict[str, tuple[int, int, int]] = {}
        """The table, the row and the epoch of each."""
        self._replay: deque[str] = deque()
        rows = _Rows(self._cursors)
        self.limit = None if max_epochs is None else max_epochs * len(rows)
        self.sampler = Sampler(sampler, rows, seed) if sampler else None

    @property
    def drawn(self) -> int:
        return sum(cursor.drawn for cursor in self._cursors)

    @property
    def exhausted(self) -> bool:
        return not self._replay and self.limit is not None and self.drawn >= self.limit

    def draw(self, count: int) -> list[Task]:
        """The next `count` tasks, or as many as are left."""
        ids = [self._replay.popleft() for _ in range(min(count, len(self._replay)))]
        count -= len(ids)
        if self.limit is not None:
            count = min(count, self.limit - self.drawn)
        if self.sampler and count > 0:
            chosen = self.sampler.choose(count, f"After {self.drawn} prompts")
            ids += [self._open_row(*_locate(self._cursors, index)) for index in chosen]
        else:
            ids += [self._open_row(*self._next()) for _ in range(count)]
        return list(map(self._task, ids))

    def settle(self, tasks: Iterable[Task]) -> dict[str, int]:
        """Returns the sampler's index of each group's row."""
        indices = {}
        for task in tasks:
            number, row, _ = self._open.pop(task.group_id)
            cursor = self._cursors[number]
            indices[task.group_id] = cursor.first + row - bisect(cursor.left_out, row)
        return indices

    def observe(self, indices: Mapping[str, int], records: Iterable[PromptGroupRecord]) -> None:
        """Only groups that are settled are shown to the sampler, so a resume shows it none a second time."""
        if self.sampler:
            self.sampler.observe((indices[record.task.group_id], Group.of(record)) for record in records)

    def unsettled(self) -> list[Task]:
        return list(map(self._task, self._open))

    def state(self) -> dict[str, Any]:
        return {
            "drawn": [cursor.drawn for cursor in self._cursors],
            "mixed_from": [cursor.mixed_from for cursor in self._cursors],
            "open": dict(self._open),
            "identity": self._identity(),
            "left_out": self.left_out,
            "sampler": self.sampler.state() if self.sampler else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, now in self._identity().items():
            before = state["identity"][name]
            if before != now and name != "weights":
                raise ConfigError(
                    f"the run cannot resume, because its position in the data is lost: the {name} changed from "
                    f"{before} to {now}. Undo that, or start a new run_dir with policy.model_name set to a checkpoint"
                )
        mixed_from = state.get("mixed_from") or [0] * len(self._cursors)
        # Shares count from here on, or the table that is now behind would have every draw until it had caught up.
        if state["identity"]["weights"] != self._identity()["weights"] or state.get("sampler"):
            mixed_from = state["drawn"]
        for cursor, drawn, start in zip(self._cursors, state["drawn"], mixed_from, strict=True):
            cursor.drawn, cursor.mixed_from = drawn, start
        if self.sampler:
            self.sampler.restore(state.get("sampler"))
        self._open = dict(state["open"])
        self._replay = deque(self._open)

    def _identity(self) -> dict[str, Any]:
        return {
            "number of rows": [len(cursor.table) for cursor in self._cursors],
            "checksum of the rows": [cursor.table.checksum for cursor in self._cursors],
            "weights": [cursor.weight for cursor in self._cursors],
            "shuffling seed": self._seed,
        }

    def _task(self, group_id: str) -> Task:
        number, index, epoch = self._open[group_id]
        return self._cursors[number].table.task(index, group_id, epoch)

    def _next(self) -> tuple[int, int]:
        # The table that is furthest behind its share: every stretch of the stream then follows the weights.
        with_rows = [(number, cursor) for number, cursor in enumerate(self._cursors) if cursor.size]
        number, cursor = min(with_rows, key=lambda item: (item[1].drawn - item[1].mixed_from + 0.5) / item[1].weight)
        epoch, index = divmod(cursor.drawn, cursor.size)
        if self._seed is not None:
            if epoch not in cursor.orders:
                # Unlike `Generator`, `RandomState` promises the same numbers in every NumPy release.
                random = np.random.RandomState(np.random.PCG64([self._seed, number, epoch]))
                cursor.orders = {epoch: random.permutation(cursor.size)}
            index = int(cursor.orders[epoch][index])
        return number, index

    def _open_row(self, number: int, place: int) -> str:
        cursor, group_id = self._cursors[number], f"train-{self.drawn}"
        self._open[group_id] = number, cursor.row(place), cursor.drawn // cursor.size
        cursor.drawn += 1
        return group_id
