"""The training loop, for every staleness bound.

Every prompt that is drawn ends in the ledger: with its step's outcomes, or as `unused` if the run ends first. A
checkpoint notes those that were still open, and how long the records were. Resuming runs the former again and cuts the
latter back, so nothing is lost and nothing appears twice.

Being cancelled is how the loop is told to stop. It may be while it samples or validates, but learning and saving are
always finished first, so there is a whole state to save.
"""

import asyncio
import logging
import math
import time
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from ramet.data.stream import TaskStream
from ramet.engines.base import Engine
from ramet.errors import ConfigError, RametError
from ramet.learner.base import Learner
from ramet.learner.settings import LossSettings
from ramet.records import Metrics, Outcome, main_metric
from ramet.runs.checkpoints import Checkpoints
from ramet.runs.folder import RunFolder
from ramet.runtime.coroutines import uninterrupted
from ramet.training.collector import Collector
from ramet.training.health import Health
from ramet.training.observer import Observer
from ramet.training.settings import GrpoSettings
from ramet.training.step import Step, StepRunner, sync_weights
from ramet.training.teachers import Teachers
from ramet.training.time_limit import TimeLimit
from ramet.training.validation import Validator

logger = logging.getLogger(__name__)


def planned_steps(settings: GrpoSettings, num_prompts: int | None) -> int:
    """The most steps that a run over `num_prompts` prompts can take."""
    if num_prompts is None:
        return settings.max_num_steps
    return min(settings.max_num_steps, math.ceil(num_prompts / settings.prompts_per_round))


@dataclass(kw_only=True)
class Trainer:
    settings: GrpoSettings
    loss: LossSettings
    collector: Collector[TaskStream]
    engine: Engine
    learner: Learner
    validator: Validator | None
    teachers: Teachers | None = None
    folder: RunFolder
    checkpoints: Checkpoints
    observer: Observer
    time_limit: TimeLimit
    fingerprints: dict[str, str]
    """Identify what the run was started with, so that a resumed run can compare."""
    health: Health = field(default_factory=Health)
    step: int = 0
    validation: Metrics | None = None
    """The latest validation's metrics."""
    _metrics: dict[str, Metrics] = field(default_factory=dict)
    """The present step's, under `train` and, if it was validated, `val`."""
    _consistent: bool = True
    """False while the weights may be ahead of the records."""

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._metrics = state["metrics"]
        self.validation = self._metrics.get("val")
        self.health.restore(state["health"])
        self.time_limit.restore(state["reserves"])
        self.collector.resume_at(self.step)

    async def run(self) -> None:
        self.observer.started(self.step, planned_steps(self.settings, self.collector.stream.limit))
        try:
            async with self.time_limit.running():
                await self._train()
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError):
                self._acknowledge()
            try:
                await uninterrupted(self._wind_up())
            except RametError as later:
                logger.warning("As the run ended: %s.", later)
            raise
        await uninterrupted(self._wind_up())
        self.health.check_at_end()

    async def _train(self) -> None:
        await self._reset_engine()
        await self._prepare_references()
        # A run that was stopped during a validation repeats it, so that its checkpoint is ranked by it.
        await self._validate_if_due()
        await uninterrupted(self._save())
        runner = StepRunner(self.collector, self.engine, self.learner, self.loss, self.observer, self.teachers)
        while not self._finished():
            step = await runner.collect()
            with self.time_limit.reserving("learning"):
                await uninterrupted(self._learn(runner, step), self._acknowledge)
            await self._validate_if_due()
            if self.step % self.checkpoints.settings.save_period == 0:
                await uninterrupted(self._save(), self._acknowledge)

    def _acknowledge(self) -> None:
        """Silence would invite a second Ctrl-C, which abandons the save."""
        self.health.say_once("stopping", "Stopping, once what has been learned is saved.")

    def _finished(self) -> bool:
        return self.settings.stops_at(self.step, self._metrics.get("val", {})) or self.collector.exhausted

    async def _learn(self, runner: StepRunner, step: Step) -> None:
        filled = sum(group.outcome is Outcome.TRAINED for group in step.groups)
        try:
            await runner.learn(step, self.step + 1)
        finally:
            self._consistent = not step.reached_learner
            if step.learned:
                self._record(step, self.step + 1)
        self.health.check()
        self.collector.check_filled(step.groups, filled)
        self._require_metrics("train")

    def _record(self, step: Step, number: int) -> None:
        self.folder.write_rollouts("train", number, (line for group in step.groups for line in group.lines()))
        self.folder.write_ledger(number, [(group.record.task, group.outcome, group.reason) for group in step.groups])
        indices = self.collector.stream.settle(group.record.task for group in step.groups)
        self.health.observe(step.groups)
        step.metrics["seconds"] = time.perf_counter() - step.started
        self.folder.write_metrics("train", number, step.metrics)
        self.step = number
        self._metrics = {"train": step.metrics}
        self._consistent = True
        records = [group.record for group in step.groups]
        self.observer.stepped(number, step.metrics, records)
        self.collector.stream.observe(indices, records)

    async def _prepare_references(self) -> None:
        asked = await self.validator.prepare() if self.validator else 0
        if asked:
            await self._reset_engine()
        if asked and self.step:
            logger.warning("%d validation prompts had no reference answer, and get those of step %d.", asked, self.step)

    async def _validate_if_due(self) -> None:
        is_due = self.settings.validates(self.step, is_last=self._finished())
        if self.validator is not None and "val" not in self._metrics and is_due:
            self.validation = self._metrics["val"] = await self.validator.run(self.step)
            await self._reset_engine()
            self._require_metrics("val")

    async def _reset_engine(self) -> None:
        """Each step starts on an empty cache, as it would in a resumed run; what is cached changes the rounding."""
        await sync_weights(self.engine, self.step)

    def _require_metrics(self, split: str) -> None:
        """Metrics' names depend on what the environments return, so a wrong one shows only now."""
        metrics = self._metrics[split]
        wanted = {
            "checkpointing.metric_name": self.checkpoints.settings.metric_name or "",
            "grpo.stop_at_validation_metric": f"val:{self.settings.stop_at_validation_metric or 'reward'}",
        }
        for key, value in wanted.items():
            where, _, name = value.partition(":")
            if where == split == "val" and name not in metrics and main_metric(metrics):
                nearest = get_close_matches(name, metrics, 1, 0)[0]
                raise ConfigError(f"{key}: validation has no metric {name!r}; the nearest is {nearest!r}")
            if where == split == "train" and name not in metrics:
                self.health.say_once(key, f"{key}: step {self.step} has no metric {name!r}, and so would rank last.")

    async def _wind_up(self) -> None:
        await self.collector.close()
        try:
            if self._consistent:
                await self._save()
        finally:
            reason = "the run ended before its step"
            unused = [(task, Outcome.UNUSED, reason) for task in self.collector.stream.unsettled()]
            self.folder.write_ledger(self.step + 1, unused)
            self.health.outcomes[Outcome.UNUSED] += len(unused)

    async def _save(self) -> None:
        if not self.checkpoints.settings.enabled or not self.step:
            return
        self.observer.working("saving")
        self._consistent = False  # So that a save that fails is not tried again as the run ends.
        state = {
            "data": self.collector.stream.state(),
            "health": self.health.state(),
            "record_sizes": self.folder.sync(),
            "metrics": self._metrics,
            "fingerprints": self.fingerprints,
            "reserves": self.time_limit.reserves,
        }
        with self.time_limit.reserving("saving"):
            await self.checkpoints.save(self.step, state, self.learner)
        self._consistent = True
