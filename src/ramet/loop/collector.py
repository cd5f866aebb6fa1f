"""Draws prompts and runs them until a step has its groups."""

import logging
import math
from collections.abc import Sequence

from ramet.data.stream import TaskStream
from ramet.errors import RunError
from ramet.loop.batch import Entry, admit
from ramet.loop.observer import Observer
from ramet.loop.settings import GrpoSettings
from ramet.loops import as_finished
from ramet.records import Outcome, PromptGroupRecord, Sampling, Task
from ramet.rollout.manager import RolloutManager

logger = logging.getLogger(__name__)


class Collector:
    """`drawn` holds the tasks of the step in progress, so that the ledger can account for them if it never ends."""

    def __init__(
        self,
        stream: TaskStream,
        manager: RolloutManager,
        sampling: Sampling,
        settings: GrpoSettings,
        observer: Observer,
    ) -> None:
        self.stream = stream
        self.drawn: list[Task] = []
        self.rounds = 0
        self._manager = manager
        self._sampling = sampling
        self._observer = observer
        self._settings = settings

    async def collect(self) -> list[Entry]:
        """An entry for every prompt drawn. Without dynamic sampling, a failed or skipped one is not replaced."""
        settings, wanted = self._settings, self._settings.num_prompts_per_step
        limit = settings.dynamic_sampling_max_gen_batches if settings.use_dynamic_sampling else 1
        entries: list[Entry] = []
        usable: list[Entry] = []
        self.rounds = 0
        while len(usable) < wanted and self.rounds < limit and not self.stream.exhausted:
            self.rounds += 1
            tasks = self.stream.draw(math.ceil(wanted * settings.batch_multiplier))
            self.drawn += tasks
            entries += [admit(record, settings) for record in await self._run(tasks)]
            usable = [entry for entry in entries if entry.outcome is Outcome.TRAINED]
        for entry in usable[wanted:]:
            entry.end(Outcome.STALE, "dynamic sampling had filled the step, and a lag of 0 allows no later one")
        return entries

    def check_filled(self, entries: Sequence[Entry], filled: int) -> None:
        """Speak up if dynamic sampling reached its limit with only `filled` groups for the step."""
        settings = self._settings
        if not settings.use_dynamic_sampling or filled == settings.num_prompts_per_step or self.stream.exhausted:
            return
        shortfall = (
            f"Dynamic sampling found {filled} of the {settings.num_prompts_per_step} groups that a step needs among "
            f"{len(entries)} prompts (grpo.dynamic_sampling_max_gen_batches is {self.rounds})"
        )
        if filled:
            logger.warning("%s, so the step trained on fewer.", shortfall)
        else:
            raise RunError(f"{shortfall}. The first of them ended as {entries[0].outcome}: {entries[0].reason}")

    async def _run(self, tasks: Sequence[Task]) -> list[PromptGroupRecord]:
        """The records in the order of the tasks, whichever finished first."""
        records = {}
        self._observer.progressed("sampling", 0, len(tasks))
        jobs = (self._manager.run(task, self._settings.num_generations_per_prompt, self._sampling) for task in tasks)
        async for record in as_finished(jobs, len(tasks)):
            records[record.task.group_id] = record
            self._observer.progressed("sampling", len(records), len(tasks))
        return [records[task.group_id] for task in tasks]
