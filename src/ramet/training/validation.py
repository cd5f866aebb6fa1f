"""Validation and evaluation: the same rollouts as in training, on fixed rows with fixed seeds.

Each group is written and counted as it finishes, and none is kept.
"""

import logging
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ramet.data.sample import sample_of
from ramet.data.table import Table
from ramet.records import Completion, Metrics, PromptGroupRecord, Sample, Sampling, Task
from ramet.rewards.group import by_role
from ramet.rollout.metrics import RolloutStatistics, labelled
from ramet.rollout.pass_at_k import majority_at, pass_at
from ramet.runs.folder import RunFolder
from ramet.runs.saved_rollouts import rollout_lines
from ramet.runtime.coroutines import as_finished, uninterrupted
from ramet.training.health import PROMPT_WINDOW, RecentFailures, RewardErrors
from ramet.training.observer import Observer
from ramet.training.outages import Outages
from ramet.training.references import References
from ramet.training.teachers import Teachers

logger = logging.getLogger(__name__)

_EXAMPLES = 200


@dataclass(frozen=True, slots=True)
class ValidationPlan:
    """`count` rollouts of a fixed sample of `limit` rows of each set, `width` prompts at a time.

    If they are `ordered`, a batch of prompts starts only when the one before has finished, as timing would otherwise
    decide what runs together.
    """

    sets: Mapping[str, Sequence[Table]]
    count: int
    sampling: Sampling
    limit: int | None
    width: int
    ordered: bool
    takes_first: bool = False
    """The first rows, in place of a sample."""

    @property
    def size(self) -> int:
        sizes = (sum(map(len, tables)) for tables in self.sets.values())
        return sum(min(rows, self.limit or rows) for rows in sizes)

    @property
    def tables(self) -> list[Table]:
        return [table for tables in self.sets.values() for table in tables]

    def all_tasks(self) -> Iterator[Task]:
        return (task for name in self.sets for task in self.tasks(name))

    def tasks(self, name: str) -> Iterator[Task]:
        tables = self.sets[name]
        for number, index in sample_of(tables, self.limit, first=self.takes_first):
            yield tables[number].task(index, f"{name}-{number}-{index}")


class _Statistics(RolloutStatistics):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._ks = sorted({count, *(2**power for power in range(count.bit_length()))})
        self.prompts = self._skipped = 0

    def add(self, record: PromptGroupRecord) -> None:
        super().add(record)
        self.prompts += 1
        self._skipped += record.skipped is not None
        for role in by_role(record.completions):
            self._add_attempts([record.completions[index] for index in role])

    def _add_attempts(self, attempts: Sequence[Completion]) -> None:
        votes = [(_vote(each), each.reward) for each in attempts if each.reward is not None]
        for k in self._ks:
            if k <= len(votes):
                self.observe(f"pass@{k}", pass_at(k, [reward for _, reward in votes]))
                self.observe(f"majority@{k}", majority_at(k, votes))

    def metrics(self) -> Metrics:
        metrics: Metrics = {f"{name}@{k}": None for name in ("pass", "majority") for k in self._ks}
        metrics |= super().metrics()
        return metrics | {"accuracy": metrics["reward"], "num_prompts": self.prompts, "prompts/skipped": self._skipped}


def _lines(record: PromptGroupRecord, name: str) -> Iterator[dict[str, Any]]:
    return rollout_lines(record, lambda _: {"set": name})


def _with_logprobs(completion: Completion, logprobs: Iterator[float]) -> Completion:
    replies = []
    for reply in completion.replies:
        turn = replace(reply.turn, logprobs=tuple(islice(logprobs, reply.turn.num_sampled)))
        replies.append(replace(reply, turn=turn))
    return replace(completion, replies=tuple(replies))


def _vote(completion: Completion) -> str | None:
    answer = completion.score.details.get("extracted_answer", completion.answer.strip() or None)
    return None if answer is None else str(answer)


@dataclass
class Validator:
    plan: ValidationPlan
    outages: Outages
    folder: RunFolder
    observer: Observer
    strict: bool = False
    """For an evaluation: sustained failure ends it, and its rollouts can be read as they are written."""
    finished: Callable[[Task], PromptGroupRecord | None] = lambda _: None
    """Gives a task's record, if it has one already."""
    reference_folders: Sequence[Path] = ()
    teachers: Teachers | None = None
    measure: Callable[[Sequence[Sample]], Coroutine[Any, Any, list[Sample]]] | None = None
    """The policy's log-probabilities of demonstrations, as `Learner.measure` gives them."""
    first_error: str | None = None

    def __post_init__(self) -> None:
        which = "the first" if self.plan.takes_first else "a fixed sample of"
        for name, tables in self.plan.sets.items():
            rows = sum(map(len, tables))
            if self.plan.limit and rows > self.plan.limit:
                logger.info("The set %r has %d rows, of which %s %d are used.", name, rows, which, self.plan.limit)

    async def prepare(self) -> int:
        """Fix the answers that judges compare with, and return how many of them the present model had to give."""
        self._references = References(self.outages, self.folder.path, *self.reference_folders)
        if not any(route.judges for route in self.outages.manager.routes.values()):
            return 0
        self.observer.working("sampling reference answers")
        return await self._references.fill(self.plan.all_tasks(), self.plan.tables, self.plan.sampling, self.plan.width)

    async def run(self, step: int) -> Metrics:
        started = time.perf_counter()
        whole = _Statistics(self.plan.count)
        # Where there is only one set or one environment, its statistics are those of the whole.
        only = {"set": len(self.plan.sets) == 1, "env": len(self.outages.manager.routes) == 1}
        parts: dict[str, dict[str, _Statistics]] = {
            kind: defaultdict(lambda: _Statistics(self.plan.count)) for kind in only
        }
        examples: list[PromptGroupRecord] = []
        failures = RecentFailures()
        reward_errors = RewardErrors()
        self.first_error = None
        with self.folder.rollouts("validation", step, live=self.strict) as write:
            for name in self.plan.sets:
                async with aclosing(self._measured_records(name)) as records:
                    async for record in records:
                        write(_lines(record, name))
                        whole.add(record)
                        for kind, label in (("set", name), ("env", record.task.env)):
                            if only[kind]:
                                parts[kind][label] = whole
                            else:
                                parts[kind][label].add(record)
                        if len(examples) < _EXAMPLES:
                            examples.append(record)
                        reward_errors.observe(record)
                        if whole.prompts > PROMPT_WINDOW:  # A share of fewer says little.
                            reward_errors.check()
                        self.first_error = self.first_error or record.skipped or record.first_error
                        if self.strict:
                            failures.reasons.append(None if record.usable else record.first_error)
                            failures.check()
                        self.observer.progressed(f"validating {name!r}", whole.prompts, self.plan.size)

        reward_errors.check()
        metrics = whole.metrics()
        for kind, statistics in parts.items():
            metrics |= labelled(kind, {label: each.metrics() for label, each in statistics.items()})
        metrics["seconds"] = time.perf_counter() - started
        self.folder.write_metrics("validation", step, metrics)
        self.observer.validated(step, metrics, examples)
        if self.first_error:
            message = "Validation leaves out %d skipped prompts and %d unscored rollouts. The first: %s."
            logger.warning(message, metrics["prompts/skipped"], metrics["num_unscored_rollouts"], self.first_error)
        return metrics

    async def _measured_records(self, name: str) -> AsyncGenerator[PromptGroupRecord, None]:
        """Groups without a reward are held back, and measured many at once so that they share their prefixes."""
        held: list[PromptGroupRecord] = []
        async with aclosing(self._records(name)) as records:
            async for record in records:
                if record.objective == "reward" or record.rewards:
                    yield record
                    continue
                held.append(record)
                if len(held) == self.plan.width:
                    for measured in await self._measured(held):
                        yield measured
                    held = []
        for measured in await self._measured(held):
            yield measured

    async def _measured(self, records: list[PromptGroupRecord]) -> list[PromptGroupRecord]:
        if self.teachers:
            records = await self.teachers.score(records, self.plan.sampling.temperature)
        numbers = [number for number, record in enumerate(records) if record.objective == "sft" and record.completions]
        if self.measure and numbers:
            samples = [Sample(records[number].completions[0].turns, 0.0, supervised=True) for number in numbers]
            for number, sample in zip(numbers, await uninterrupted(self.measure(samples)), strict=True):
                completion = _with_logprobs(records[number].completions[0], iter(sample.prev_logprobs or ()))
                records[number] = replace(records[number], completions=(completion,))
        return records

    async def _records(self, name: str) -> AsyncGenerator[PromptGroupRecord, None]:
        plan = self.plan
        tasks = map(self._references.for_validation, plan.tasks(name))

        async def play(task: Task, attempts: int | None) -> PromptGroupRecord:
            return await self.outages.manager.run(task, plan.count, plan.sampling, attempts)

        async def run(task: Task) -> PromptGroupRecord:
            earlier = self.finished(task)
            if earlier:
                return self.outages.manager.shape(earlier)
            return await self.outages.run_until_up(play, task, plan.tables)

        if not plan.ordered:
            async with aclosing(as_finished(map(run, tasks), plan.width)) as records:
                async for record in records:
                    yield record
        while batch := list(islice(tasks, plan.width)):
            waiting = deque(task.group_id for task in batch)
            held = {}
            async with aclosing(as_finished(map(run, batch), plan.width)) as records:
                async for record in records:
                    held[record.task.group_id] = record
                    while waiting and waiting[0] in held:
                        yield held.pop(waiting.popleft())
