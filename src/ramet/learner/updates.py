"""The tree learner: it cuts a batch into updates and those into micro-batches, within the memory that there is.

It holds no weights. Workers do, in this process or as ranks, and each is sent only the samples that it computes.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol, TypeVar

from ramet.errors import RunError
from ramet.learner.base import Update
from ramet.learner.loss import Totals
from ramet.learner.memory import Recomputed
from ramet.learner.metrics import MetricAccumulator
from ramet.learner.optimizer import learning_rate
from ramet.learner.passes import Work
from ramet.learner.schedule import deal
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.learner.sharing import size_of
from ramet.learner.worker import OutOfMemoryError, Profile, Share, Worker
from ramet.model.devices import GIB
from ramet.records import Metrics, Sample

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CPU_BUDGET = 1280


class Workers(Protocol):
    count: int
    """How many shares they compute at once."""
    profile: Profile

    async def each(self, method: Callable[..., Awaitable[T]], shares: Sequence[list[Share]], *others: Any) -> list[T]:
        """Call a method of `Worker` on each, with its own shares. If one runs out of memory, all give the call up."""

    async def save(self, folder: Path, *, optimizer: bool) -> None: ...


class _Dealt(NamedTuple):
    shares: list[list[Share]]
    indices: list[list[int]]
    """For each worker, those of its samples in the order in which it computes them."""


class TreeLearner:
    """A `Learner` that has its passes run by `workers`."""

    def __init__(self, workers: Workers, settings: LearnerSettings, loss: LossSettings, total_steps: int) -> None:
        self._workers = workers
        self._profile = workers.profile
        self._settings = settings
        self._loss = loss
        self._total_steps = total_steps
        self._budget = settings.micro_batch_tokens
        self._recomputes_all = False
        self._num_out_of_memory = 0
        self._peak_bytes = 0

    async def measure(self, samples: Sequence[Sample]) -> list[Sample]:
        if not samples:
            return []
        results, dealt = await self._within_memory(Worker.measure, samples)
        measured = list(samples)
        for indices, own in zip(dealt.indices, results, strict=True):
            for index, (logprobs, kl) in zip(indices, own, strict=True):
                measured[index] = replace(samples[index], prev_logprobs=logprobs, reference_kl=kl)
        return measured

    async def train(self, samples: Sequence[Sample], step: int) -> Update:
        size = self._settings.train_global_batch_size or len(samples) or 1
        slices = [range(start, min(start + size, len(samples))) for start in range(0, len(samples), size)]
        useful = [indices for indices in slices if any(self._needs_pass(samples[index]) for index in indices)]
        updates = useful * self._settings.passes_per_batch
        samples = await self._with_previous(samples, {index for indices in updates[1:] for index in indices})

        works = [await self._update([samples[index] for index in indices], step) for indices in updates]
        num_out_of_memory = self._num_out_of_memory
        self._num_out_of_memory = 0
        accumulator = MetricAccumulator(self._loss)
        for work in works:
            accumulator.merge(work.accumulator)
        if samples and not updates:
            # Nothing to learn from, but the sampler is still checked against the learner, on one rollout.
            probe = [min(samples, key=self._size)]
            work = await self._summed(Worker.evaluate, probe, _totals(probe))
            accumulator = work.accumulator

        applied = {index for indices, work in zip(updates, works, strict=True) if work.applied for index in indices}
        discarded = frozenset(index for indices in updates for index in indices) - applied
        metrics = accumulator.metrics() | _work_metrics(works)
        metrics["lr"] = learning_rate(self._settings, step, self._total_steps)
        metrics |= accumulator.mismatch(step - 1)
        metrics |= {"global_valid_seqs": len(samples), "global_valid_toks": _totals(samples).tokens}
        metrics["num_out_of_memory"] = num_out_of_memory
        if self._peak_bytes:
            metrics["max_gpu_memory_gib"] = self._peak_bytes / GIB
        return Update(metrics, discarded)

    async def save(self, folder: Path, *, optimizer: bool) -> None:
        await self._workers.save(folder, optimizer=optimizer)

    def _needs_pass(self, sample: Sample) -> bool:
        loss = self._loss
        is_positive_example = loss.positive_example_nll_weight > 0 and sample.reward > 0
        return sample.has_signal or loss.trains_every_rollout or is_positive_example

    async def _with_previous(self, samples: Sequence[Sample], later: set[int]) -> list[Sample]:
        """Measure the samples that are trained after the weights have moved. The first update needs no such pass."""
        unmeasured = [i for i in sorted(later) if samples[i].prev_logprobs is None and not samples[i].supervised]
        missing = [index for index in unmeasured if self._needs_pass(samples[index])]
        measured = dict(zip(missing, await self.measure([samples[index] for index in missing]), strict=True))
        return [measured.get(index, sample) for index, sample in enumerate(samples)]

    async def _update(self, samples: list[Sample], step: int) -> Work:
        needed = [sample for sample in samples if self._needs_pass(sample)]
        return await self._summed(Worker.update, needed, _totals(samples), step)

    async def _summed(self, method: Callable[..., Awaitable[Work]], samples: list[Sample], *others: Any) -> Work:
        works, _ = await self._within_memory(method, samples, *others)
        self._peak_bytes = max(work.peak_bytes for work in works)
        for work in works[1:]:
            works[0].merge(work)
        return works[0]

    async def _within_memory(
        self, method: Callable[..., Awaitable[T]], samples: Sequence[Sample], *others: Any
    ) -> tuple[list[T], _Dealt]:
        """Each worker's result. Whenever memory runs out, all start again with smaller micro-batches, for good."""
        while True:
            dealt = await asyncio.to_thread(self._deal, samples)
            try:
                return await self._workers.each(method, dealt.shares, *others), dealt
            except OutOfMemoryError as error:
                self._num_out_of_memory += 1
                self._use_less_memory([share for own in dealt.shares for share in own], str(error))

    def _deal(self, samples: Sequence[Sample]) -> _Dealt:
        """Demonstrations have micro-batches of their own, as no temperature and no reference applies to them."""
        count, profile = self._workers.count, self._profile
        dealt = _Dealt([[] for _ in range(count)], [[] for _ in range(count)])
        for supervised in sorted({sample.supervised for sample in samples}):
            indices = [index for index, sample in enumerate(samples) if sample.supervised == supervised]
            part = [samples[index] for index in indices]
            budget, recomputed = self._plan(part)
            schedules = deal(part, budget, count, share=profile.runs_trees, keep_prefixes=profile.runs_prefix_passes)
            for worker, schedule in enumerate(schedules):
                batches = [[part[place] for place in batch] for batch in schedule.batches]
                dealt.shares[worker].append(Share(batches, schedule.prefixes, supervised, recomputed))
                dealt.indices[worker].extend(indices[place] for batch in schedule.batches for place in batch)
        return dealt

    def _use_less_memory(self, shares: list[Share], cause: str) -> None:
        sizes = [self._size(*batch) for share in shares for batch in share.batches if len(batch) > 1]
        recomputed_layers = min(share.recomputed.layers for share in shares)
        may_recompute = self._settings.activation_checkpointing is None
        if sizes:
            self._budget = max(1, max(sizes) // 2)
            change = f"policy.micro_batch_tokens={self._budget}"
        elif may_recompute and recomputed_layers < self._profile.layers:
            self._recomputes_all = True
            change = "policy.activation_checkpointing=true"
        else:
            is_switched_off = not may_recompute and not recomputed_layers
            remedy = "Set policy.activation_checkpointing, or lower" if is_switched_off else "Lower"
            is_sharded = self._settings.dtensor_v2_cfg.enabled
            other = "raise policy.dtensor_v2_cfg.context_parallel_size" if is_sharded else "set policy.lora"
            raise RunError(
                f"the learner ran out of memory on a single rollout. {remedy} policy.max_total_sequence_length or "
                f"policy.logprob_chunk_size, or {other} ({cause:.200})"
            )
        logger.warning("The learner ran out of memory, and goes on with %s.", change)

    def _plan(self, samples: Sequence[Sample]) -> tuple[int, Recomputed]:
        """The tokens of a micro-batch, and what its backward pass computes again."""
        sizes = [self._size(sample) for sample in samples]
        longest = max(sizes, default=0)
        activations = self._profile.activations
        everything = Recomputed(self._profile.layers)
        recomputes_all = self._recomputes_all or self._settings.activation_checkpointing
        # A long prompt must be held anyway. Room beside it lets its rollouts share it.
        if activations is None:
            budget = self._budget or max(self._cpu_budget(samples), longest * 3 // 2)
            return budget, everything if recomputes_all else Recomputed(0)
        prompt = max((len(sample.turns[0].prompt_ids) for sample in samples), default=0)
        usual = activations.micro_batch_tokens
        budget = self._budget or max(usual, min(prompt + usual // 2, activations.longest_rollout))
        largest_pass = min(max(budget, longest), sum(sizes))
        return budget, everything if recomputes_all else activations.recomputed(largest_pass, prompt)

    def _cpu_budget(self, samples: Sequence[Sample]) -> int:
        """If the samples have to be cut anyway, smaller passes are as fast in less memory."""
        return _CPU_BUDGET if self._size(*samples) <= _CPU_BUDGET else _CPU_BUDGET // 2

    def _size(self, *samples: Sample) -> int:
        return size_of(*samples, share=self._profile.runs_trees)


def _totals(samples: Sequence[Sample]) -> Totals:
    return Totals(
        tokens=sum(sample.num_sampled for sample in samples),
        samples=len(samples),
        positive_tokens=sum(sample.num_sampled for sample in samples if sample.reward > 0),
    )


def _work_metrics(works: list[Work]) -> Metrics:
    applied = [work for work in works if work.applied]
    return {
        "loss": fmean([work.loss for work in applied] or [0.0]),
        "kl_penalty": fmean([work.kl for work in applied] or [0.0]),
        "grad_norm": fmean([work.grad_norm for work in applied] or [0.0]),
        "num_updates": len(applied),
        "num_nonfinite_updates": len(works) - len(applied),
        "num_micro_batches": sum(work.passes for work in works),
        "num_learner_tokens": sum(work.nodes for work in works),
    }
