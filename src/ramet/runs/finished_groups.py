"""The groups that an interrupted evaluation had finished."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ramet.records import PromptGroupRecord, Task
from ramet.redaction import masked
from ramet.runs.saved_rollouts import completion_of, read_lines, saved_row
from ramet.runtime.encoding import loads


class FinishedGroups:
    """Moves the rollouts aside, to be written anew with the rest. Only whole groups that were all scored count.

    `counts` has the size of each environment's groups. What is aside is only ever added to, so an interruption of the
    resumed run loses nothing either.
    """

    def __init__(self, rollouts: Path, counts: Mapping[str, int]) -> None:
        self.path = rollouts.with_suffix(".earlier")
        if rollouts.exists():
            _append_whole_lines(rollouts, self.path)
            rollouts.unlink()
        self.path.touch()
        offsets: defaultdict[str, dict[int, int]] = defaultdict(dict)
        sizes: dict[str, int | None] = {}
        for _, offset, line in read_lines(self.path, torn_end=True):
            sizes[line["group_id"]] = counts.get(line["env"])
            if line["index"] == 0:
                offsets[line["group_id"]].clear()
            if line["raw_reward"] is not None:
                offsets[line["group_id"]][line["index"]] = offset
        self._offsets = {name: list(found.values()) for name, found in offsets.items() if len(found) == sizes[name]}
        self._file = self.path.open("rb")

    def __len__(self) -> int:
        return len(self._offsets)

    def record(self, task: Task) -> PromptGroupRecord | None:
        lines = [line_at(self._file, offset) for offset in self._offsets.get(task.group_id, ())]
        if not lines or (lines[0].get("row"), lines[0]["opponent"]) != (saved_row(task.row), masked(task.opponent)):
            return None
        metrics = {name: value for name, value in lines[0]["group_metrics"].items() if value is not None}
        return PromptGroupRecord(task, tuple(map(completion_of, lines)), metrics=metrics)

    def close(self) -> None:
        self._file.close()


def line_at(file: BinaryIO, offset: int) -> dict[str, Any]:
    file.seek(offset)
    line: dict[str, Any] = loads(file.readline())
    return line


def _append_whole_lines(source: Path, target: Path) -> None:
    if target.exists():
        with target.open("rb") as file:
            os.truncate(target, sum(len(line) for line in file if line.endswith(b"\n")))
    with source.open("rb") as lines, target.open("ab") as file:
        file.writelines(line for line in lines if line.endswith(b"\n"))
