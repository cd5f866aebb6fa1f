"""Runs the groups that the scheduler lets start, and hands them over a step at a time.

In off-policy training, groups keep running while the learner trains. Every prompt that is drawn stays open in the
stream until its step settles it, so a checkpoint or the ledger can account for it at any moment.
"""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, Protocol, TypeVar

from ramet.data.table import Table
from ramet.errors import RunError
from ramet.records import Metrics, Outcome, PromptGroupRecord, Sampling, Task
from ramet.runtime.coroutines import cancel
from ramet.training.batch import BatchGroup, admit
from ramet.training.observer import Observer
from ramet.training.outages import Outages
from ramet.training.scheduler import Selection, StepScheduler
from ramet.training.settings import GrpoSettings

logger = logging.getLogger(__name__)


class TaskSource(Protocol):
    tables: Sequence[Table]

    @property
    def exhausted(self) -> bool: ...

    def draw(self, count: int) -> list[Task]: ...


Source = TypeVar("Source", bound=TaskSource)


class Collector(Generic[Source]):
    def __init__(
        self, stream: Source, outages: Outages, sampling: Sampling, settings: GrpoSettings, observer: Observer
    ) -> None:
        self.stream = stream
        self.sampling = sampling
        self.settings = settings
        self._outages = outages
        self._observer = observer
        self._scheduler = StepScheduler(settings)
        self._tasks: dict[str, Task] = {}
        """In the order in which they were drawn."""
        self._jobs: dict[str, asyncio.Task[PromptGroupRecord]] = {}
        self._abandoned: set[asyncio.Task[PromptGroupRecord]] = set()
        self._finished: dict[str, BatchGroup] = {}
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None

    @property
    def exhausted(self) -> bool:
        return self.stream.exhausted and self._scheduler.empty

    def resume_at(self, step: int) -> None:
        self._scheduler.version = step

    async def collect(self) -> tuple[list[BatchGroup], Metrics]:
        """Every group that ends with the next step. Only dynamic sampling replaces one that fails."""
        wanted = self.settings.num_prompts_per_step
        while True:
            if self._failure is not None:
                raise self._failure
            self._start_more()
            now = time.monotonic()
            step = self._scheduler.take(now, exhausted=self.stream.exhausted)
            if step:
                return self._hand_over(step)
            self._observer.progressed("sampling", min(wanted, len(self._scheduler.ready)), wanted)
            self._changed.clear()
            wake_at = self._scheduler.next_change(now)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if wake_at is None else wake_at - now):
                    await self._changed.wait()

    def advance(self) -> None:
        """Called after the weight sync that ends a step."""
        self._scheduler.advance()
        self._run_ahead()

    async def close(self) -> None:
        jobs, self._jobs = self._jobs, {}
        await cancel([*jobs.values(), *self._abandoned])

    def check_filled(self, groups: Sequence[BatchGroup], filled: int) -> None:
        """Warn or raise if dynamic sampling reached its limit with only `filled` groups for the step."""
        wanted = self.settings.num_prompts_per_step
        if not self.settings.use_dynamic_sampling or filled == wanted or self.stream.exhausted:
            return
        shortfall = (
            f"Dynamic sampling found {filled} of the {wanted} groups that a step needs among {len(groups)} prompts "
            f"(grpo.dynamic_sampling_max_gen_batches is {self.settings.dynamic_sampling_max_gen_batches})"
        )
        if not filled:
            raise RunError(f"{shortfall}. The first of them ended as {groups[0].outcome}: {groups[0].reason}")
        logger.warning("%s, so the step trained on fewer.", shortfall)

    def _run_ahead(self) -> None:
        # In on-policy training, nothing may run beside a validation or a save.
        if self.settings.max_trajectory_age_steps and self._failure is None:
            try:
                self._start_more()
            except RunError as error:  # From `data.sampler`. Raised in a task's callback, it would be lost.
                self._failure = error

    def _start_more(self) -> None:
        for task in self.stream.draw(self._scheduler.room()):
            self._tasks[task.group_id] = task
            self._scheduler.start(task.group_id, task.env, time.monotonic())
            self._run(task)

    def _run(self, task: Task) -> None:
        job = asyncio.create_task(self._outages.run_until_up(self._play, task, self.stream.tables))
        self._jobs[task.group_id] = job
        job.add_done_callback(partial(self._ended, task.group_id))

    async def _play(self, task: Task, attempts: int | None) -> PromptGroupRecord:
        count = self.settings.num_generations_per_prompt
        return await self._outages.manager.run(task, count, self.sampling, attempts)

    def _ended(self, key: str, job: "asyncio.Task[PromptGroupRecord]") -> None:
        error = RunError(f"the environment of {key} cancelled its own group") if job.cancelled() else job.exception()
        if self._jobs.get(key) is not job:
            self._abandoned.discard(job)
            return
        del self._jobs[key]
        self._changed.set()
        self._failure = self._failure or error
        if error is None:
            group = self._finished[key] = admit(job.result(), self.settings)
            self._scheduler.finish(key, time.monotonic(), usable=group.outcome is Outcome.TRAINED)
            self._run_ahead()

    def _hand_over(self, step: Selection) -> tuple[list[BatchGroup], Metrics]:
        for key in step.restarts:
            self._abandoned.add(self._jobs[key])
            self._jobs[key].cancel()
            self._run(self._tasks[key])
            logger.info("%s is a straggler, and starts afresh for a later step.", self._tasks[key].place)
        for key in step.surplus:
            reason = "dynamic sampling had filled the step, and on-policy training allows no later one"
            self._finished[key].end(Outcome.STALE, reason)
        ending = {*step.members, *step.replaced, *step.surplus}
        groups = [self._finished.pop(key) for key in self._tasks if key in ending]
        self._tasks = {key: task for key, task in self._tasks.items() if key not in ending}
        metrics: Metrics = {}
        if self.settings.use_dynamic_sampling:
            metrics["dynamic_sampling_num_gen_batches"] = math.ceil(len(groups) / self.settings.prompts_per_round)
        if self.settings.max_trajectory_age_steps:
            metrics |= {"num_buffered_groups": len(self._finished), "num_running_groups": len(self._jobs)}
            metrics["num_restarted_stragglers"] = len(step.restarts)
        return groups, metrics
