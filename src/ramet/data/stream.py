"""The order in which training rows are drawn."""

from bisect import bisect
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ramet.data.table import Table
from ramet.errors import ConfigError
from ramet.records import Task


@dataclass
class _Cursor:
    table: Table
    weight: float
    left_out: list[int]
    """In ascending order."""
    drawn: int = 0
    orders: dict[int, NDArray[Any]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.table) - len(self.left_out)

    def row(self, place: int) -> int:
        """The table's index of the row that has this place among those that are drawn."""
        return place + bisect(range(len(self.left_out)), place, key=lambda number: self.left_out[number] - number)


class TaskStream:
    """Mixes tables by weight. Each table has epochs of its own, and the run's epoch is the total number of rows.

    The counts of rows drawn from each table determine all later draws. A task is open until it is settled, and a
    restored stream replays the open ones first.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        *,
        seed: int,
        shuffle: bool,
        max_epochs: int | None,
        left_out: Sequence[list[int]] = (),
    ) -> None:
        """`left_out` has the indices of each table's rows that are never drawn."""
        self.tables = tables
        self.left_out = list(left_out) if len(left_out) == len(tables) else [[] for _ in tables]
        weighted = any(table.source.weight is not None for table in tables)
        self._cursors = []
        for table, omitted in zip(tables, self.left_out, strict=True):
            weight = (table.source.weight or 1) if weighted else len(table) - len(omitted)
            self._cursors.append(_Cursor(table, weight, omitted))
        self._seed = seed if shuffle else None
        self._open: dict[str, tuple[int, int, int]] = {}
        """The table, the row and the epoch of each."""
        self._replay: deque[str] = deque()
        self.limit = None if max_epochs is None else max_epochs * sum(cursor.size for cursor in self._cursors)

    @property
    def drawn(self) -> int:
        return sum(cursor.drawn for cursor in self._cursors)

    @property
    def exhausted(self) -> bool:
        return not self._replay and self.limit is not None and self.drawn >= self.limit

    def draw(self, count: int) -> list[Task]:
        """The next `count` tasks, or as many as are left."""
        tasks: list[Task] = []
        while len(tasks) < count and not self.exhausted:
            group_id = self._replay.popleft() if self._replay else self._next()
            tasks.append(self._task(group_id))
        return tasks

    def settle(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            del self._open[task.group_id]

    def unsettled(self) -> list[Task]:
        return list(map(self._task, self._open))

    def state(self) -> dict[str, Any]:
        drawn = [cursor.drawn for cursor in self._cursors]
        return {"drawn": drawn, "open": dict(self._open), "identity": self._identity(), "left_out": self.left_out}

    def restore(self, state: dict[str, Any]) -> None:
        for name, now in self._identity().items():
            before = state["identity"][name]
            if before != now:
                raise ConfigError(
                    f"the run cannot resume, because its position in the data is lost: the {name} changed from "
                    f"{before} to {now}. Undo that, or start a new run_dir with policy.model_name set to a checkpoint"
                )
        for cursor, drawn in zip(self._cursors, state["drawn"], strict=True):
            cursor.drawn = drawn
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

    def _next(self) -> str:
        # The table that is furthest behind its share: every stretch of the stream then follows the weights.
        with_rows = [(number, cursor) for number, cursor in enumerate(self._cursors) if cursor.size]
        number, cursor = min(with_rows, key=lambda item: (item[1].drawn + 0.5) / item[1].weight)
        epoch, index = divmod(cursor.drawn, cursor.size)
        if self._seed is not None:
            if epoch not in cursor.orders:
                # Unlike `Generator`, `RandomState` promises the same numbers in every NumPy release.
                random = np.random.RandomState(np.random.PCG64([self._seed, number, epoch]))
                cursor.orders = {epoch: random.permutation(cursor.size)}
            index = int(cursor.orders[epoch][index])
        group_id = f"train-{self.drawn}"
        self._open[group_id] = number, cursor.row(index), epoch
        cursor.drawn += 1
        return group_id
