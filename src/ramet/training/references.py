"""The fixed answers that judged validation compares with: the rows' own, or else the starting model's."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from ramet.data.table import Table
from ramet.errors import ConfigError
from ramet.records import PromptGroupRecord, Sampling, Task
from ramet.runs.folder import REFERENCES
from ramet.runs.saved_rollouts import read_lines
from ramet.runtime.coroutines import as_finished
from ramet.runtime.encoding import dumps
from ramet.runtime.files import replace_file
from ramet.runtime.seeds import seed_of
from ramet.training.outages import Outages

ROW_FIELD = "reference_answer"


class References:
    """A model's answers are kept in a folder, by their prompts, so that they stay fixed when its weights are gone."""

    def __init__(self, outages: Outages, *folders: Path) -> None:
        """It writes to the first folder, and also takes what the others hold."""
        self._outages = outages
        self._path = folders[0] / REFERENCES
        self._answers = {key: answer for folder in reversed(folders) for key, answer in _read(folder / REFERENCES)}

    def for_validation(self, task: Task) -> Task:
        opponent = (_own(task) or self._answers.get(_key(task))) if self._needed_by(task) else None
        return replace(task, validating=True, opponent=opponent)

    async def fill(self, tasks: Iterable[Task], tables: Sequence[Table], sampling: Sampling, width: int) -> int:
        """Have the present model answer the prompts that have no reference yet, and return how many it was asked."""
        missing = {
            _key(task): task for task in tasks if self._needed_by(task) and self.for_validation(task).opponent is None
        }

        async def play(task: Task, attempts: int | None) -> PromptGroupRecord:
            return await self._outages.manager.play(task, 1, sampling, attempts)

        # Another id gives other seeds, or the first validation would compare an answer with itself.
        renamed = (replace(task, group_id=f"reference-{key}") for key, task in missing.items())
        jobs = (self._outages.run_until_up(play, task, tables) for task in renamed)
        async with aclosing(as_finished(jobs, width)) as records:
            async for record in records:
                if record.completions and not record.first_error:
                    self._answers[_key(record.task)] = record.completions[0].answer
        if self._answers:
            lines = (dumps({"key": key, "answer": answer}) + b"\n" for key, answer in sorted(self._answers.items()))
            replace_file(self._path, b"".join(lines))
        return len(missing)

    def _needed_by(self, task: Task) -> bool:
        return any(judge.needs_opponent for judge in self._outages.manager.routes[task.env].judges)


def _own(task: Task) -> str | None:
    return None if task.row.get(ROW_FIELD) in (None, "") else str(task.row[ROW_FIELD])


def _key(task: Task) -> str:
    return f"{seed_of(task.env, dumps(task.prompt.messages)):016x}"


def _read(path: Path) -> Iterator[tuple[str, str]]:
    if not path.exists():
        return
    for number, _, line in read_lines(path):
        if not all(isinstance(line.get(name), str) for name in ("key", "answer")):
            raise ConfigError(f"{path}, line {number}: it should have a key and an answer")
        yield line["key"], line["answer"]
