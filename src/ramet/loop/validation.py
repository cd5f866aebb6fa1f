"""Validation and evaluation: the same rollouts as in training, on fixed rows with fixed seeds."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import comb

from ramet.data.table import Table
from ramet.loop.collector import Sampler
from ramet.loop.observer import Observer
from ramet.loop.run_folder import RunFolder, rollout_line
from ramet.loop.settings import GrpoSettings
from ramet.records import Metrics, PromptGroupRecord, Task
from ramet.rollout.metrics import breakdown, mean, summarize_groups

logger = logging.getLogger(__name__)


class Validator:
    def __init__(
        self,
        sets: Mapping[str, Sequence[Table]],
        sampler: Sampler,
        settings: GrpoSettings,
        folder: RunFolder,
        observer: Observer,
    ) -> None:
        self.first_error: str | None = None
        self._sets = sets
        self._sampler = sampler
        self._settings = settings
        self._folder = folder
        self._observer = observer
        for name, tables in sets.items():
            if (rows := sum(map(len, tables))) > (settings.max_val_samples or rows):
                message = "The set %r has %d rows, of which grpo.max_val_samples takes the first %d."
                logger.info(message, name, rows, settings.max_val_samples)

    async def run(self, step: int) -> Metrics:
        started = time.perf_counter()
        labelled: list[tuple[str, PromptGroupRecord]] = []
        for name, tables in self._sets.items():
            tasks = islice(_tasks(name, tables), self._settings.max_val_samples)
            while chunk := list(islice(tasks, self._settings.val_batch_size)):
                labelled += [(name, record) for record in await self._sampler.run(chunk, f"validating {name!r}")]
        lines = (rollout_line(r, index, set=name) for name, r in labelled for index in range(len(r.completions)))
        self._folder.write_rollouts("validation", step, lines)
        records = [record for _, record in labelled]
        metrics = self._measure(records)
        metrics |= breakdown("set", labelled, self._measure)
        metrics |= breakdown("env", ((record.task.env, record) for record in records), self._measure)
        metrics["seconds"] = time.perf_counter() - started
        self._folder.write_metrics("validation", step, metrics)
        self._observer.validated(step, metrics, records)

        self.first_error = next(filter(None, (record.skipped or record.first_error for record in records)), None)
        if self.first_error:
            message = "Validation leaves out %d skipped prompts and %d unscored rollouts. The first: %s."
            logger.warning(message, metrics["prompts/skipped"], metrics["num_unscored_rollouts"], self.first_error)
        return metrics

    def _measure(self, records: Sequence[PromptGroupRecord]) -> Metrics:
        metrics = summarize_groups(records)
        groups = [record.rewards for record in records]
        count = self._sampler.count
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            metrics[f"pass@{k}"] = mean(pass_at(k, rewards) for rewards in groups if len(rewards) >= k)
        return metrics | {
            "accuracy": metrics["reward"],
            "num_prompts": len(records),
            "prompts/skipped": sum(record.skipped is not None for record in records),
        }


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these rollouts, picked at random, include one with a reward above 0."""
    return 1 - comb(sum(reward <= 0 for reward in rewards), k) / comb(len(rewards), k)


def _tasks(name: str, tables: Sequence[Table]) -> Iterator[Task]:
    """The tables' rows in turn, so that a limit on their number leaves none of the tables out."""
    for index in range(max(map(len, tables))):
        for number, table in enumerate(tables):
            if index < len(table):
                yield table.task(index, f"{name}-{number}-{index}")
