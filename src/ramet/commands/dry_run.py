"""A few small steps of real training, which grow towards the config's size for as long as there is time.

Every environment gets an equal share of the prompts, so that a rare one is tried too. The weights are updated, since
only then do the optimiser's memory and a sampler that misses updates show. Nothing is saved.
"""

import logging
import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, cycle, islice

from ramet.commands.train import open_parts
from ramet.config.saved import as_saved
from ramet.engines.local.copy import SeparateEngine
from ramet.engines.local.engine import LocalEngine
from ramet.errors import RunError
from ramet.learner.tree import size_of
from ramet.records import Outcome, Sample, Task
from ramet.report.commentary import summary
from ramet.report.diagnosis import RunHistory, findings
from ramet.report.preview import DryRunStep, memory_line, overview, sharing_lines, time_line, unanswered_lines
from ramet.rollout.manager import RolloutManager
from ramet.runtime.coroutines import all_of, uninterrupted
from ramet.session.learning import check_launch
from ramet.session.local_model import TrainableModel
from ramet.session.run import Run
from ramet.training.batch import Batch, BatchGroup, admit
from ramet.training.observer import Observer

logger = logging.getLogger(__name__)

_SECONDS = 40.0
_GROUPS_WITH_SPREAD, _GROUPS_WITHOUT = 8, 16


class DryRun:
    def __init__(self, run: Run, tasks: Mapping[str, Sequence[Task]], steps: int) -> None:
        self._run, self._config, self._steps = run, run.inputs.config, steps
        self._environments = list(tasks)
        self._tasks = _in_turn(tasks)
        self._entries: list[BatchGroup] = []
        self._rounds: list[DryRunStep] = []
        self._case = RunHistory(as_saved(self._config), patience=1)

    @property
    def had_faults(self) -> bool:
        return any(entry.record.first_error for entry in self._entries)

    async def run(self) -> None:
        """Raises `RunError`, after the report, if the run would fail, or would learn nothing from an environment."""
        check_launch(self._run)
        model, manager, watchdog = await open_parts(self._run, None, self._steps)
        async with model.engine.updating(0):  # A sampler with weights of its own gets the learner's.
            pass
        deadline = time.monotonic() + _SECONDS
        async with watchdog.watching():
            while size := self._next_size(deadline - time.monotonic()):
                await self._step(list(islice(self._tasks, size)), model, manager, watchdog)
        logger.info("%s", "\n".join(self._report(model)))
        if obstacle := next(self._obstacles(), None):
            raise RunError(obstacle)

    def _obstacles(self) -> Iterator[str]:
        for name in self._environments:
            entries = self._entries_of(name)
            if all(entry.outcome in (Outcome.FAILED, Outcome.SKIPPED) for entry in entries):
                yield f"none of {len(entries)} prompts of {name} could be trained on. The first: {entries[0].reason}"
        tried, failed = len(self._entries), [entry for entry in self._entries if entry.outcome is Outcome.FAILED]
        if len(failed) > tried / 2:
            yield f"{len(failed)} of {tried} prompts failed, a share that ends a run. The first: {failed[0].reason}"
        spread = any(entry.outcome is Outcome.TRAINED for entry in self._entries)
        if self._config.grpo.use_dynamic_sampling and not spread and tried >= _GROUPS_WITHOUT:
            yield f"none of {tried} groups had a spread, so dynamic sampling could not fill a step"

    def _next_size(self, seconds_left: float) -> int:
        full = self._config.grpo.num_prompts_per_step
        smallest = max(len(self._environments), min(2, full))
        if not self._rounds:
            return smallest
        last = self._rounds[-1]
        if len(self._rounds) > 1 and last.size >= full and all(map(self._is_clear, self._environments)):
            return 0
        affordable = min(int(seconds_left / last.seconds * last.size), 4 * last.size, max(full, smallest))
        if len(self._rounds) == 1 and seconds_left > 0:
            return max(affordable, smallest)
        return affordable if affordable >= min(last.size, full) else 0

    def _is_clear(self, name: str) -> bool:
        entries = self._entries_of(name)
        spread = any(entry.outcome is Outcome.TRAINED for entry in entries)
        return len(entries) >= (_GROUPS_WITH_SPREAD if spread else _GROUPS_WITHOUT)

    def _entries_of(self, name: str) -> list[BatchGroup]:
        return [entry for entry in self._entries if entry.record.task.env == name]

    async def _step(
        self, tasks: list[Task], model: TrainableModel, manager: RolloutManager, observer: Observer
    ) -> None:
        config, step, engine = self._config, len(self._rounds) + 1, model.engine
        size, sampling = config.grpo.num_generations_per_prompt, config.policy.generation.training
        observer.working(f"trying {len(tasks)} prompts")
        started, busy = time.perf_counter(), engine.busy_seconds
        entries = [admit(each, config.grpo) for each in await all_of(manager.run(t, size, sampling) for t in tasks)]
        collected = time.perf_counter()
        computed = min(engine.busy_seconds - busy, collected - started)
        async with engine.updating(step):
            metrics = await uninterrupted(Batch(entries, config.grpo, config.loss).train(model.learning.learner, step))
        self._entries += entries
        self._case.add({"split": "train", "step": step, **metrics})
        samples = [Sample(each.turns, 0) for entry in entries for each in entry.record.completions if each.turns]
        tokens, distinct = size_of(*samples, share=False), size_of(*samples, share=True)
        times = computed, collected - started - computed, time.perf_counter() - collected
        self._rounds.append(DryRunStep(len(tasks), *times, tokens, distinct, metrics))

    def _report(self, model: TrainableModel) -> Iterator[str]:
        grpo, rounds = self._config.grpo, self._rounds
        yield f"\nTried {len(self._entries)} prompts in {len(rounds)} small steps.\n"
        groups = {name: [entry.record for entry in self._entries_of(name)] for name in self._environments}
        yield overview(groups)
        yield from unanswered_lines(groups)
        yield from sharing_lines(rounds)
        yield time_line(rounds, grpo, self._steps)
        yield memory_line(rounds, *_host_memory_gib(), self._cache_growth_gib(model))
        yield summary(findings(self._case))
        for name in self._environments:
            entries = self._entries_of(name)
            if len(entries) < _GROUPS_WITHOUT and {entry.outcome for entry in entries} == {Outcome.NO_SIGNAL}:
                logger.warning("No group of %s had a spread, but %d are too few to tell.", name, len(entries))

    def _cache_growth_gib(self, model: TrainableModel) -> float:
        """Of all that a step holds, only the sampler's cache is not bounded by the micro-batch."""
        engine = model.engine.receiver if isinstance(model.engine, SeparateEngine) else model.engine
        if not isinstance(engine, LocalEngine):
            return 0.0
        largest = max(self._rounds, key=lambda each: each.size)
        needed = largest.distinct * self._config.grpo.num_prompts_per_step / largest.size
        growth = max(0.0, min(needed, engine.limits.cache_tokens) - largest.distinct)
        return growth * engine.bytes_per_token / 2**30


def _in_turn(tasks: Mapping[str, Sequence[Task]]) -> Iterator[Task]:
    for number, own in zip(count(), cycle([cycle(each) for each in tasks.values()])):
        yield replace(next(own), group_id=f"check-{number}")


def _host_memory_gib() -> tuple[float, float]:
    """This process's peak, and what the machine has."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak / 2**30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
