"""Runs the groups that the scheduler lets start, and hands them over a step at a time.

With a lag, groups run on while the learner trains. Every prompt that is drawn stays open in the stream until its step
settles it, so a checkpoint or the ledger can account for it at any moment.
"""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ramet.data.stream import TaskStream
from ramet.errors import RunError
from ramet.records import Metrics, Outcome, PromptGroupRecord, Sampling, Task
from ramet.runtime.coroutines import cancel
from ramet.training.batch import BatchGroup, admit
from ramet.training.observer import Observer
from ramet.training.outages import Outages
from ramet.training.scheduler import Step, StepScheduler
from ramet.training.settings import GrpoSettings

logger = logging.getLogger(__name__)


class Collector:
    def __init__(
        self,
        stream: TaskStream,
        outages: Outages,
        sampling: Sampling,
        settings: GrpoSettings,
        observer: Observer,
    ) -> None:
        self.stream = stream
        self._outages = outages
        self.sampling = sampling
        self._observer = observer
        self._settings = settings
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
        """An entry for every prompt that ends with the next step. Only dynamic sampling replaces one that fails."""
        wanted = self._settings.num_prompts_per_step
        while True:
            if self._failure is not None:
                raise self._failure
            self._start_more()
            if step := self._scheduler.take(now := time.monotonic(), exhausted=self.stream.exhausted):
                return self._hand_over(step)
            self._observer.progressed("sampling", min(wanted, len(self._scheduler.ready)), wanted)
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout((at := self._scheduler.next_change(now)) and at - now):
                    await self._changed.wait()

    def advance(self) -> None:
        """The sampler has the weights that the last step has made."""
        self._scheduler.advance()
        self._run_ahead()

    async def close(self) -> None:
        jobs, self._jobs = self._jobs, {}
        await cancel([*jobs.values(), *self._abandoned])

    def check_filled(self, entries: Sequence[BatchGroup], filled: int) -> None:
        """Speak up if dynamic sampling reached its limit with only `filled` groups for the step."""
        settings, limit = self._settings, self._settings.dynamic_sampling_max_gen_batches
        if not settings.use_dynamic_sampling or filled == settings.num_prompts_per_step or self.stream.exhausted:
            return
        shortfall = (
            f"Dynamic sampling found {filled} of the {settings.num_prompts_per_step} groups that a step needs among "
            f"{len(entries)} prompts (grpo.dynamic_sampling_max_gen_batches is {limit})"
        )
        if filled:
            logger.warning("%s, so the step trained on fewer.", shortfall)
        else:
            raise RunError(f"{shortfall}. The first of them ended as {entries[0].outcome}: {entries[0].reason}")

    def _run_ahead(self) -> None:
        # Without a lag, nothing may run beside a validation or a save.
        if self._settings.max_trajectory_age_steps and self._failure is None:
            self._start_more()

    def _start_more(self) -> None:
        for task in self.stream.draw(self._scheduler.room()):
            self._tasks[task.group_id] = task
            self._scheduler.start(task.group_id, task.env, time.monotonic())
            self._run(task)

    def _run(self, task: Task) -> None:
        running = self._outages.outlast(self._play, task, self.stream.tables)
        job = self._jobs[task.group_id] = asyncio.create_task(running)
        job.add_done_callback(partial(self._ended, task.group_id))

    async def _play(self, task: Task, attempts: int | None) -> PromptGroupRecord:
        count = self._settings.num_generations_per_prompt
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
            entry = self._finished[key] = admit(job.result(), self._settings)
            self._scheduler.finish(key, time.monotonic(), usable=entry.outcome is Outcome.TRAINED)
            self._run_ahead()

    def _hand_over(self, step: Step) -> tuple[list[BatchGroup], Metrics]:
        for key in step.restarts:
            self._abandoned.add(self._jobs[key])
            self._jobs[key].cancel()
            self._run(task := self._tasks[key])
            logger.info("%s is far slower than its like, and starts afresh for a later step.", task.place)
        for key in step.surplus:
            reason = "dynamic sampling had filled the step, and a lag of 0 allows no later one"
            self._finished[key].end(Outcome.STALE, reason)
        ending = {*step.members, *step.replaced, *step.surplus}
        entries = [self._finished.pop(key) for key in self._tasks if key in ending]
        self._tasks = {key: task for key, task in self._tasks.items() if key not in ending}
        metrics: Metrics = {}
        if self._settings.use_dynamic_sampling:
            metrics["dynamic_sampling_num_gen_batches"] = math.ceil(len(entries) / self._settings.prompts_per_round)
        if self._settings.max_trajectory_age_steps:
            metrics |= {"num_buffered_groups": len(self._finished), "num_running_groups": len(self._jobs)}
            metrics["num_restarted_stragglers"] = len(step.restarts)
        return entries, metrics
