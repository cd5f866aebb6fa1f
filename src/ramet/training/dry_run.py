"""The steps of `ramet check`: small, real ones, which grow towards the config's size for as long as there is time.

Every environment gets an equal share of the prompts, so that a rare one is tried too. The weights are updated, since
only then do the optimiser's memory and a broken weight sync show. Nothing is saved.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from ramet.data.table import Table
from ramet.engines.base import Engine
from ramet.errors import RunError
from ramet.learner.base import Learner
from ramet.learner.settings import LossSettings
from ramet.records import Outcome, Sampling, Task
from ramet.rollout.manager import RolloutManager
from ramet.runtime.coroutines import uninterrupted
from ramet.training.batch import BatchGroup
from ramet.training.collector import Collector
from ramet.training.observer import Observer
from ramet.training.outages import Outages
from ramet.training.settings import GrpoSettings
from ramet.training.step import Step, StepRunner, sync_weights
from ramet.training.teachers import Teachers

GROUPS_WITHOUT_SPREAD = 16
"""How many groups it takes to show that an environment has no reward spread."""
_GROUPS_WITH_SPREAD = 8
_SECONDS = 40.0


@dataclass
class _FixedTasks:
    """The prompts of one step. As they then run out, nothing is replaced or started for a later step."""

    tasks: list[Task]
    tables: Sequence[Table] = ()

    @property
    def exhausted(self) -> bool:
        return not self.tasks

    def draw(self, count: int) -> list[Task]:
        drawn, self.tasks = self.tasks[:count], self.tasks[count:]
        return drawn


@dataclass(kw_only=True)
class DryRun:
    tasks: Mapping[str, Sequence[Task]]
    """A sample of each environment's rows."""
    settings: GrpoSettings
    loss: LossSettings
    sampling: Sampling
    manager: RolloutManager
    engine: Engine
    learner: Learner
    observer: Observer
    teachers: Teachers | None = None
    steps: list[Step] = field(default_factory=list)

    async def run(self) -> None:
        await sync_weights(self.engine, 0)
        deadline = time.monotonic() + _SECONDS
        outages = Outages(self.manager, self.observer, max_pauses=0)  # An outage is reported, not waited out.
        in_turn = map(next, cycle([cycle(own) for own in self.tasks.values()]))
        tasks = (replace(task, group_id=f"check-{number}") for number, task in enumerate(in_turn))
        while size := self._next_size(deadline - time.monotonic()):
            settings = self.settings.model_copy(update={"num_prompts_per_step": size})
            source = _FixedTasks(list(islice(tasks, size)))
            collector = Collector(source, outages, self.sampling, settings, self.observer)
            runner = StepRunner(collector, self.engine, self.learner, self.loss, self.observer, self.teachers)
            try:
                self.steps.append(await runner.collect())
            finally:
                await collector.close()
            await uninterrupted(runner.learn(self.steps[-1], len(self.steps)))

    def groups(self, environment: str | None = None) -> list[BatchGroup]:
        return [group for step in self.steps for group in step.groups if environment in (None, group.record.task.env)]

    def check(self) -> None:
        """Raise if the real run would fail, or would learn nothing from an environment."""
        for name in self.tasks:
            own = self.groups(name)
            if all(group.outcome in (Outcome.FAILED, Outcome.SKIPPED) for group in own):
                raise RunError(f"none of {len(own)} prompts of {name} could be trained on. The first: {own[0].reason}")
        tried = len(self.groups())
        reasons = [group.reason for group in self.groups() if group.outcome is Outcome.FAILED]
        if len(reasons) > tried / 2:
            raise RunError(
                f"{len(reasons)} of {tried} prompts failed, a share that ends a run. The first: {reasons[0]}"
            )
        if self.settings.use_dynamic_sampling and not self._has_spread() and tried >= GROUPS_WITHOUT_SPREAD:
            raise RunError(f"none of {tried} groups had a spread, so dynamic sampling could not fill a step")

    def _next_size(self, seconds_left: float) -> int:
        full = self.settings.num_prompts_per_step
        smallest = max(len(self.tasks), min(2, full))
        if not self.steps:
            return smallest
        last = len(self.steps[-1].groups)
        if len(self.steps) > 1 and last >= full and all(map(self._is_conclusive, self.tasks)):
            return 0
        seconds = time.perf_counter() - self.steps[-1].started
        affordable = min(int(seconds_left / seconds * last), 4 * last, max(full, smallest))
        if len(self.steps) == 1 and seconds_left > 0:
            return max(affordable, smallest)
        return affordable if affordable >= min(last, full) else 0

    def _is_conclusive(self, name: str) -> bool:
        return len(self.groups(name)) >= (_GROUPS_WITH_SPREAD if self._has_spread(name) else GROUPS_WITHOUT_SPREAD)

    def _has_spread(self, environment: str | None = None) -> bool:
        return any(group.outcome is Outcome.TRAINED for group in self.groups(environment))
