"""The tree learner: it cuts a batch into updates and those into micro-batches, within the memory that there is."""

import gc
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import torch

from ramet.errors import RunError, describe
from ramet.learner.base import Update
from ramet.learner.loss import Totals
from ramet.learner.memory import Activations, Recomputed
from ramet.learner.metrics import MetricAccumulator
from ramet.learner.optimizer import Optimizer
from ramet.learner.passes import Objective, Passes, Work
from ramet.learner.prefix import Prefixes
from ramet.learner.settings import LearnerSettings
from ramet.learner.tree import cut, shared_prefixes, size_of
from ramet.model.companions import Companions
from ramet.model.devices import GIB, is_out_of_memory
from ramet.model.loading import write_weights
from ramet.model.policy import Policy
from ramet.records import Metrics, Sample, Sampling

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CPU_BUDGET = 1280


class LocalLearner:
    """A `Learner` that updates the policy in place. `RankLearner` is the same on a shard of the policy.

    On a GPU, `activations` say how large a pass may be, and what it must compute again.
    """

    _optimizer_type = Optimizer

    def __init__(
        self,
        policy: Policy,
        companions: Companions,
        settings: LearnerSettings,
        objective: Objective,
        total_steps: int,
        activations: Activations | None = None,
    ) -> None:
        self._policy = policy
        self._network = policy.network
        self._companions = companions
        self._settings = settings
        self._loss = objective.loss
        self._passes = Passes(policy, settings, objective)
        self._supervised_passes = Passes(policy, settings, Objective(objective.loss.for_demonstrations, Sampling()))
        self._optimizer = self._optimizer_type(policy, settings, total_steps)
        self._budget = settings.micro_batch_tokens
        self._activations = activations
        self._recomputes_all = False
        self._num_out_of_memory = 0

    async def measure(self, samples: Sequence[Sample]) -> list[Sample]:
        return await self._within_memory(partial(self._measure_all, samples), samples)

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
            work = await self._accumulate(torch.no_grad()(Passes.learn), probe, _totals(probe))
            accumulator = work.accumulator

        applied = {index for indices, work in zip(updates, works, strict=True) if work.applied for index in indices}
        discarded = frozenset(index for indices in updates for index in indices) - applied
        metrics = accumulator.metrics() | _work_metrics(works) | {"lr": self._optimizer.learning_rate(step)}
        metrics |= accumulator.mismatch(step - 1)
        metrics |= {"global_valid_seqs": len(samples), "global_valid_toks": _totals(samples).tokens}
        metrics["num_out_of_memory"] = num_out_of_memory
        if self._network.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self._network.device)
            metrics["max_gpu_memory_gib"] = max(await self._from_all(peak)) / GIB
        return Update(metrics, discarded)

    async def save(self, folder: Path, *, optimizer: bool) -> None:
        await self._policy.compute(self._save_model, folder / "model")
        if optimizer:
            await self._policy.compute(self._optimizer.save, folder)

    def restore(self, folder: Path) -> None:
        """Load the optimiser state of the checkpoint that the policy was loaded from."""
        self._optimizer.load(folder)

    def _save_model(self, folder: Path) -> None:
        with self._policy.in_full_precision():
            write_weights(self._policy, folder)
        self._companions.save_pretrained(folder)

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
        work = await self._accumulate(Passes.learn, needed, _totals(samples))
        work.grad_norm = await self._policy.compute(self._optimizer.apply, step)
        return work

    async def _accumulate(self, learn: Callable[..., None], samples: list[Sample], totals: Totals) -> Work:
        async def own_share() -> Work:
            work = Work(MetricAccumulator(self._loss))
            await self._each_batch(
                samples, lambda passes, batch, prefixes: learn(passes, batch, totals, work, prefixes)
            )
            await self._policy.compute(work.to_host)
            return work

        work, *others = await self._from_all(await self._within_memory(own_share, samples))
        for other in others:
            work.merge(other)
        return work

    async def _measure_all(self, samples: Sequence[Sample]) -> list[Sample]:
        results = await self._each_batch(samples, Passes.measure)
        own = {index: sample for batch, found in results for index, sample in zip(batch, found, strict=True)}
        measured = {index: sample for share in await self._from_all(own) for index, sample in share.items()}
        return [measured[index] for index in range(len(samples))]

    async def _each_batch(
        self, samples: Sequence[Sample], run: Callable[[Passes, list[Sample], Prefixes], T]
    ) -> list[tuple[list[int], T]]:
        """The sample indices of each of this rank's micro-batches, with what `run` returns for it.

        Demonstrations have micro-batches of their own, as no temperature and no reference applies to them.
        """
        results = []
        for supervised, passes in ((False, self._passes), (True, self._supervised_passes)):
            indices = [index for index, sample in enumerate(samples) if sample.supervised == supervised]
            part = [samples[index] for index in indices]
            budget, passes.recomputed = self._plan(part)
            batches = [[indices[place] for place in batch] for batch in self._own_batches(part, budget)]
            members = [[samples[index] for index in batch] for batch in batches]
            with closing(self._prefixes(members)) as prefixes:
                for batch, each in zip(batches, members, strict=True):
                    results.append((batch, await self._policy.compute(run, passes, each, prefixes)))
        return results

    async def _within_memory(self, job: Callable[[], Awaitable[T]], samples: Sequence[Sample]) -> T:
        """Start the job again with smaller micro-batches, for good, whenever memory runs out.

        All of it is repeated, since a backward pass that fails has already added to some of the gradients.
        """
        while True:
            try:
                return await job()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                cause = describe(error)
            self._optimizer.discard_gradient()
            gc.collect()
            self._num_out_of_memory += 1
            self._use_less_memory(samples, cause)

    def _use_less_memory(self, samples: Sequence[Sample], cause: str) -> None:
        budget, recomputed = self._plan(samples)
        shared = [batch for batch in self._own_batches(samples, budget) if len(batch) > 1]
        may_recompute = self._settings.activation_checkpointing is None
        if shared:
            self._budget = max(1, max(self._size(*(samples[index] for index in batch)) for batch in shared) // 2)
            change = f"policy.micro_batch_tokens={self._budget}"
        elif may_recompute and recomputed.layers < len(self._passes.layers):
            self._recomputes_all = True
            change = "policy.activation_checkpointing=true"
        else:
            is_switched_off = not may_recompute and not recomputed.layers
            remedy = "Set policy.activation_checkpointing, or lower" if is_switched_off else "Lower"
            raise RunError(
                f"the learner ran out of memory on a single rollout. {remedy} policy.max_total_sequence_length or "
                f"policy.logprob_chunk_size, or set policy.lora ({cause:.200})"
            )
        logger.warning("The learner ran out of memory, and goes on with %s.", change)

    def _plan(self, samples: Sequence[Sample]) -> tuple[int, Recomputed]:
        """The tokens of a micro-batch, and what its backward pass computes again. Every rank finds the same."""
        sizes = [self._size(sample) for sample in samples]
        longest = max(sizes, default=0)
        activations = self._activations
        everything = Recomputed(len(self._passes.layers))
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
        return size_of(*samples, share=self._network.runs_trees)

    def _own_batches(self, samples: Sequence[Sample], budget: int) -> list[list[int]]:
        return cut(samples, budget, share=self._network.runs_trees)

    def _prefixes(self, batches: list[list[Sample]]) -> Prefixes:
        return Prefixes(shared_prefixes(batches) if self._network.runs_prefix_passes else ())

    async def _from_all(self, own: T) -> list[T]:
        """All-gather a value over the data-parallel ranks, of which there is one here."""
        return [own]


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
