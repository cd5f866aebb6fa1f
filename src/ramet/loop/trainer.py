"""The training loop.

Every prompt that is drawn ends in the ledger: with its step's outcomes, or as `unused` if the step never ends. A
checkpoint notes how long the records were, and resuming cuts them back to that, so nothing appears twice.
"""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from ramet.engines.base import Engine
from ramet.errors import ConfigError, RunError
from ramet.learner.base import Learner
from ramet.learner.settings import LossSettings
from ramet.loop.batch import Batch, Entry
from ramet.loop.checkpoints import Checkpoints
from ramet.loop.collector import Collector
from ramet.loop.health import Health
from ramet.loop.observer import Observer
from ramet.loop.run_folder import RunFolder
from ramet.loop.saved_rollouts import rollout_line
from ramet.loop.settings import GrpoSettings
from ramet.loop.validation import Validator
from ramet.records import Metrics, Outcome

logger = logging.getLogger(__name__)


def planned_steps(settings: GrpoSettings, num_prompts: int | None) -> int:
    """The most steps that a run over `num_prompts` prompts can take."""
    if num_prompts is None:
        return settings.max_num_steps
    per_step = math.ceil(settings.num_prompts_per_step * settings.batch_multiplier)
    return min(settings.max_num_steps, math.ceil(num_prompts / per_step))


@dataclass(kw_only=True)
class Trainer:
    settings: GrpoSettings
    loss: LossSettings
    collector: Collector
    engine: Engine
    learner: Learner
    validator: Validator | None
    folder: RunFolder
    checkpoints: Checkpoints
    observer: Observer
    health: Health = field(default_factory=Health)
    step: int = 0
    validation: Metrics | None = None
    """The latest validation's metrics."""
    _metrics: dict[str, Metrics] = field(default_factory=dict)
    """The present step's, under `train` and, if it was validated, `val`."""
    _saved_step: int = 0

    def restore(self, state: dict[str, Any]) -> None:
        self.step = self._saved_step = state["step"]
        self._metrics = state["metrics"]
        self.validation = self._metrics.get("val")
        self.health.restore(state["health"])

    async def run(self) -> None:
        self.observer.started(self.step, planned_steps(self.settings, self.collector.stream.limit))
        await self._reset_engine()
        if self.validator is not None and (asked := await self.validator.prepare()):
            await self._reset_engine()
            if self.step:
                logger.warning(
                    "%d validation prompts have no reference answer yet, and get those of step %d.", asked, self.step
                )
        if self.step == 0 and self.settings.val_at_start:
            await self._validate()
        try:
            while not self._finished():
                await self._train_step()
                if self._due(self.settings.val_period) or (self.settings.val_at_end and self._finished()):
                    await self._validate()
                if self._due(self.checkpoints.settings.save_period) or self._finished():
                    await self._save()
        except (RunError, ConfigError):
            # Between steps all state is whole, so the steps since the last checkpoint need not be lost.
            if not self.collector.drawn:
                await self._save()
            raise
        finally:
            unused = [(task, Outcome.UNUSED, "the run ended during its step") for task in self.collector.drawn]
            self.folder.write_ledger(self.step + 1, unused)
        self.health.check_at_end()

    def _due(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    def _finished(self) -> bool:
        name, threshold = self.settings.stop_at_validation_metric, self.settings.stop_at_validation_threshold
        value = self._metrics.get("val", {}).get(name or "")
        reached = value is not None and threshold is not None and value >= threshold
        return reached or self.step >= self.settings.max_num_steps or self.collector.stream.exhausted

    async def _train_step(self) -> None:
        started, step = time.perf_counter(), self.step + 1
        entries = await self.collector.collect()
        filled = sum(entry.outcome is Outcome.TRAINED for entry in entries)
        sampled = time.perf_counter()

        self.observer.working("learning")
        async with self.engine.updating(step):
            metrics = await Batch(entries, self.settings, self.loss).train(self.learner, step)
        metrics |= {"timing/rollouts": sampled - started, "timing/learning": time.perf_counter() - sampled}
        if self.settings.use_dynamic_sampling:
            metrics["dynamic_sampling_num_gen_batches"] = self.collector.rounds

        self._record(step, entries)
        metrics["seconds"] = time.perf_counter() - started
        self.folder.write_metrics("train", step, metrics)
        self.step, self._metrics = step, {"train": metrics}
        self.observer.stepped(step, metrics, [entry.record for entry in entries])
        self.health.observe(entries, metrics)
        self.health.check()
        self.collector.check_filled(entries, filled)
        self._require_metrics("train")

    def _record(self, step: int, entries: Sequence[Entry]) -> None:
        lines = (
            rollout_line(
                entry.record,
                index,
                outcome=entry.outcome,
                advantage=entry.samples[index].advantage if index in entry.samples else None,
                masked=entry.masked.get(index),
            )
            for entry in entries
            for index in range(len(entry.record.completions))
        )
        with self.folder.rollouts("train", step) as write:
            write(lines)
        self.folder.write_ledger(step, [(entry.record.task, entry.outcome, entry.reason) for entry in entries])
        self.collector.drawn.clear()

    async def _validate(self) -> None:
        if self.validator is not None:
            self.validation = self._metrics["val"] = await self.validator.run(self.step)
            await self._reset_engine()
            self._require_metrics("val")

    async def _reset_engine(self) -> None:
        """Each step starts on an empty cache, as it would in a resumed run; what is cached changes the rounding."""
        async with self.engine.updating(self.step):
            pass

    def _require_metrics(self, split: str) -> None:
        """Metrics' names depend on what the environments return, so a wrong one shows only now."""
        metrics = self._metrics[split]
        wanted = {
            "checkpointing.metric_name": self.checkpoints.settings.metric_name or "",
            "grpo.stop_at_validation_metric": f"val:{self.settings.stop_at_validation_metric or 'reward'}",
        }
        for key, value in wanted.items():
            where, _, name = value.partition(":")
            if where == split == "val" and name not in metrics and metrics["reward"] is not None:
                nearest = get_close_matches(name, metrics, 1, 0)[0]
                raise ConfigError(f"{key}: validation has no metric {name!r}; the nearest is {nearest!r}")
            if where == split == "train" and name not in metrics:
                self.health.say_once(key, f"{key}: step {self.step} has no metric {name!r}, and so would rank last.")

    async def _save(self) -> None:
        if not self.checkpoints.settings.enabled or self.step == self._saved_step:
            return
        self.observer.working("saving")
        state = {
            "data": self.collector.stream.state(),
            "health": self.health.state(),
            "record_sizes": self.folder.sync(),
            "metrics": self._metrics,
        }
        async with self.checkpoints.writing(self.step, state) as path:
            await self.learner.save(path, optimizer=self.checkpoints.settings.save_optimizer)
        self._saved_step = self.step
