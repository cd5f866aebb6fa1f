"""The procedural tasks of the `reasoning-gym` package, each with that package's scorer."""

import asyncio
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ramet.chat.messages import mapping_of
from ramet.envs.base import Episode
from ramet.envs.builtin.base import require_packages
from ramet.envs.builtin.forms import Form
from ramet.envs.builtin.golds import required_text
from ramet.envs.builtin.markup import last_box, unwrapped
from ramet.envs.builtin.reasoning_process import ScorerProcess
from ramet.envs.builtin.sandbox import require_bubblewrap
from ramet.envs.builtin.settings import ReasoningGymSettings
from ramet.envs.runner import Runner
from ramet.errors import BadInput, ConfigError, NotScored, Outage
from ramet.records import Row, Score
from ramet.runtime.cores import usable_cores

_CHECK_SECONDS_FOR_A_TASK = 3.0
_CHECK_SECONDS_FOR_A_ROW = 0.0002


class ReasoningGym(Runner):
    has_grader_timeout = True

    def __init__(self, settings: ReasoningGymSettings) -> None:
        require_packages("reasoning_gym")
        isolated = settings.sandbox == "bubblewrap"
        if isolated:
            require_bubblewrap()
        count = min(usable_cores(), 8)
        self._processes = [ScorerProcess(isolated, settings.grader_timeout_s) for _ in range(count)]
        self._idle = list(self._processes)
        try:
            self._idle[-1].start()
        except Outage as error:
            raise ConfigError(f"cannot run: {error}") from error
        self._threads = ThreadPoolExecutor(count, "reasoning-gym")
        self._seconds_left: dict[str, float] = defaultdict(lambda: _CHECK_SECONDS_FOR_A_TASK)

    def check_row(self, row: Row) -> None:
        _entry(row)

    def check_gold(self, row: Row) -> None:
        """Rows beyond a task's time budget are skipped. Scoring makes the same check, so a bad gold never pays."""
        entry = _entry(row)
        task = entry["metadata"]["source_dataset"]
        self._seconds_left[task] += _CHECK_SECONDS_FOR_A_ROW
        if self._seconds_left[task] <= 0:
            return
        started = time.perf_counter()
        try:
            self._idle[-1].check(entry)
        finally:
            self._seconds_left[task] -= time.perf_counter() - started

    def forms(self, row: Row) -> list[Form]:
        return [Form.TAGS, Form.BOX, Form.BARE]

    async def score(self, episode: Episode) -> Score:
        entry = _entry(episode.row)
        answer = _answer(episode.answer)
        reward = await asyncio.get_running_loop().run_in_executor(self._threads, self._reward, entry, answer)
        details = {"task_name": entry["metadata"]["source_dataset"], "extracted_answer": answer or None}
        return Score(reward or 0.0, metrics={"grader_timeouts": int(reward is None)}, details=details)

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        await asyncio.to_thread(self._threads.shutdown)
        for process in self._processes:
            process.close()

    def _reward(self, entry: dict[str, Any], answer: str) -> float | None:
        process = self._idle.pop()  # There is one for each thread.
        try:
            return process.score(entry, answer)
        except BadInput as problem:
            raise NotScored(str(problem)) from problem
        finally:
            self._idle.append(process)


def _entry(row: Row) -> dict[str, Any]:
    metadata = mapping_of(row.get("metadata"), "metadata")
    metadata = metadata | {"source_dataset": required_text(metadata, "source_dataset")}
    answer = row.get("answer")
    # A task that any solution answers has none.
    if answer is not None and not isinstance(answer, str):
        answer = required_text(row, "answer")
    return {"question": row.get("question"), "answer": answer, "metadata": metadata}


def _answer(text: str) -> str:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, tagged = before.rpartition("<answer>")
    if opened and closed:
        text = tagged
    return unwrapped(last_box(text) or text)
