"""What one process does with its share of an update: the passes over its micro-batches, and the optimiser's step."""

import gc
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ramet.errors import describe
from ramet.learner.loss import Totals
from ramet.learner.memory import Activations, Recomputed
from ramet.learner.metrics import MetricAccumulator
from ramet.learner.optimizer import Optimizer
from ramet.learner.passes import Measured, Objective, Passes, Work
from ramet.learner.prefix import Prefixes
from ramet.learner.settings import LearnerSettings
from ramet.learner.tree import SharedPrefix
from ramet.model.companions import Companions
from ramet.model.devices import is_out_of_memory
from ramet.model.loading import write_weights
from ramet.model.policy import Policy
from ramet.records import Sample, Sampling

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Share:
    """One worker's micro-batches, of rollouts or else of demonstrations, and the prefixes of each."""

    batches: list[list[Sample]]
    prefixes: list[list[SharedPrefix]]
    supervised: bool
    recomputed: Recomputed


@dataclass(frozen=True, slots=True)
class Profile:
    """What planning a worker's passes needs to know of it. On a GPU, `activations` say how large one may be."""

    runs_trees: bool
    runs_prefix_passes: bool
    layers: int
    """How many can be computed again in the backward pass."""
    activations: Activations | None


class OutOfMemoryError(Exception):
    """A pass ran out of memory. The weights are as they were before the call, and there is no gradient."""


class Worker:
    """Computes with the whole policy, and updates it in place. `RankWorker` is the same on a shard."""

    count = 1
    _optimizer_type = Optimizer
    _is_sharded = False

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
        self._companions = companions
        self._loss = objective.loss
        self._passes = Passes(policy, settings, objective)
        self._supervised_passes = Passes(policy, settings, Objective(objective.loss.for_demonstrations, Sampling()))
        self._optimizer = self._optimizer_type(policy, settings, total_steps)
        network = policy.network
        self.profile = Profile(network.runs_trees, network.runs_prefix_passes, len(self._passes.layers), activations)

    async def each(self, method: Callable[..., Awaitable[T]], shares: Sequence[list[Share]], *others: Any) -> list[T]:
        """As `Workers`, it is the only one."""
        (own,) = shares
        return [await method(self, own, *others)]

    async def measure(self, shares: list[Share]) -> list[Measured]:
        """An entry for each sample, in the order of the micro-batches."""
        batches = await self._within_memory(partial(self._each_batch, shares, Passes.measure))
        return [measured for batch in batches for measured in batch]

    async def update(self, shares: list[Share], totals: Totals, step: int) -> Work:
        work = await self._accumulate(Passes.learn, shares, totals)
        work.grad_norm = await self._policy.compute(self._optimizer.apply, step)
        work.peak_bytes = self._peak_bytes()
        return work

    async def evaluate(self, shares: list[Share], totals: Totals) -> Work:
        """The sums of an update, without its gradient."""
        work = await self._accumulate(torch.no_grad()(Passes.learn), shares, totals)
        work.peak_bytes = self._peak_bytes()
        return work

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

    def _peak_bytes(self) -> int:
        device = self._policy.network.device
        return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0

    async def _accumulate(self, learn: Callable[..., None], shares: list[Share], totals: Totals) -> Work:
        work = Work(MetricAccumulator(self._loss))

        async def job() -> None:
            await self._each_batch(shares, lambda passes, batch, prefixes: learn(passes, batch, totals, work, prefixes))
            await self._policy.compute(work.to_host)

        await self._within_memory(job)
        return work

    async def _each_batch(self, shares: list[Share], run: Callable[[Passes, list[Sample], Prefixes], T]) -> list[T]:
        results = []
        for share in shares:
            passes = self._supervised_passes if share.supervised else self._passes
            passes.recomputed = share.recomputed
            with closing(Prefixes(share.prefixes, sharded=self._is_sharded)) as prefixes:
                for batch in share.batches:
                    results.append(await self._policy.compute(run, passes, batch, prefixes))
        return results

    async def _within_memory(self, job: Callable[[], Awaitable[T]]) -> T:
        try:
            return await job()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            cause = describe(error)
        # Only now, as the error's frames hold the pass's tensors.
        await self._policy.compute(self._discard_pass)
        gc.collect()
        raise OutOfMemoryError(cause)

    def _discard_pass(self) -> None:
        """A backward pass that fails has already added to some of the gradients."""
        self._optimizer.discard_gradient()
