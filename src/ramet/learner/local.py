"""The tree learner on one device."""

import gc
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import ConfigError, RunError, describe
from ramet.learner.base import Update
from ramet.learner.logprobs import Logprobs, tree_logprobs
from ramet.learner.loss import Tokens, Totals, kl_estimate, policy_loss
from ramet.learner.optimizer import Optimizer
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.learner.tally import Tally
from ramet.learner.tree import Tree, cut, pack, size_of
from ramet.model.loading import write_weights
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Metrics, Sample, Sampling

logger = logging.getLogger(__name__)

T = TypeVar("T")

_OPTIMIZER_FILE = "optimizer.safetensors"
_DEFAULT_BUDGET = {"cpu": 1280, "cuda": 8192}


@dataclass(frozen=True, slots=True)
class Objective:
    """What the learner optimises: the loss, on the sampler's distribution, with a reference if there is a KL term.

    A policy with an adapter needs none, as its reference is itself without the adapter.
    """

    loss: LossSettings
    sampling: Sampling
    reference: Network | None = None


@dataclass(slots=True)
class _Work:
    """The sums of one optimiser update."""

    loss: float = 0.0
    kl: float = 0.0
    nodes: int = 0
    passes: int = 0
    grad_norm: float = 0.0


class LocalLearner:
    """A `Learner` that updates the policy in place."""

    def __init__(
        self, policy: Policy, tokenizer: Any, settings: LearnerSettings, objective: Objective, total_steps: int
    ) -> None:
        self._policy = policy
        self._network = policy.network
        self._tokenizer = tokenizer
        self._settings = settings
        self._objective = objective
        self._optimizer = Optimizer(policy, settings, total_steps)
        self._budget = settings.micro_batch_tokens
        self._shortages = 0
        if settings.activation_checkpointing:
            _checkpoint_layers(self._network.module)

    async def measure(self, samples: Sequence[Sample]) -> list[Sample]:
        return await self._within_memory(partial(self._measure_all, samples), samples)

    async def train(self, samples: Sequence[Sample], step: int) -> Update:
        size = self._settings.train_global_batch_size or len(samples) or 1
        slices = [range(start, min(start + size, len(samples))) for start in range(0, len(samples), size)]
        useful = [indices for indices in slices if any(self._needs_pass(samples[index]) for index in indices)]
        updates = useful * self._settings.passes_per_batch
        samples = await self._with_previous(samples, {index for indices in updates[1:] for index in indices})

        tally = Tally(self._objective.loss)
        works = [await self._update([samples[index] for index in indices], step, tally) for indices in updates]
        shortages, self._shortages = self._shortages, 0
        if samples and not updates:
            # Nothing to learn from, but the sampler is still checked against the learner, on one rollout.
            probe = min(samples, key=lambda sample: size_of(sample, share=self._network.shares))
            check = torch.no_grad()(self._pass)
            await self._within_memory(
                partial(self._policy.compute, check, [probe], _totals([probe]), tally, _Work()), [probe]
            )

        applied = {index for indices, work in zip(updates, works, strict=True) if _finite(work) for index in indices}
        discarded = frozenset(index for indices in updates for index in indices) - applied
        metrics = tally.metrics() | _work_metrics(works) | {"lr": self._optimizer.learning_rate(step)}
        metrics |= {"global_valid_seqs": len(samples), "global_valid_toks": _totals(samples).tokens}
        metrics["num_out_of_memory"] = shortages
        if self._network.device.type == "cuda":
            metrics["max_gpu_memory_gib"] = torch.cuda.max_memory_allocated(self._network.device) / 2**30
        return Update(metrics, discarded)

    async def save(self, folder: Path, *, optimizer: bool) -> None:
        await self._policy.compute(self._save, folder, optimizer)

    def restore(self, folder: Path) -> None:
        """Take up the optimiser state of the checkpoint that the policy was loaded from."""
        if (folder / _OPTIMIZER_FILE).exists():
            self._optimizer.load(folder / _OPTIMIZER_FILE)
        else:
            logger.warning("%s holds no optimiser state, so the optimiser starts anew.", folder)

    def _save(self, folder: Path, optimizer: bool) -> None:
        with self._policy.in_full_precision():
            write_weights(self._policy, folder / "model")
        self._tokenizer.save_pretrained(folder / "model")
        if optimizer:
            self._optimizer.save(folder / _OPTIMIZER_FILE)

    def _needs_pass(self, sample: Sample) -> bool:
        loss = self._objective.loss
        return sample.has_signal or loss.kl_in_loss or (loss.positive_example_nll_weight > 0 and sample.reward > 0)

    async def _with_previous(self, samples: Sequence[Sample], later: set[int]) -> list[Sample]:
        """Measure the samples that are trained after the weights have moved. The first update needs no such pass."""
        missing = [i for i in sorted(later) if samples[i].prev_logprobs is None and self._needs_pass(samples[i])]
        measured = dict(zip(missing, await self.measure([samples[index] for index in missing]), strict=True))
        return [measured.get(index, sample) for index, sample in enumerate(samples)]

    async def _update(self, samples: list[Sample], step: int, tally: Tally) -> _Work:
        totals, needed = _totals(samples), [sample for sample in samples if self._needs_pass(sample)]

        async def accumulate() -> tuple[_Work, Tally]:
            work, own = _Work(), Tally(self._objective.loss)
            for indices in self._cut(needed):
                await self._policy.compute(self._pass, [needed[index] for index in indices], totals, own, work)
            return work, own

        work, own = await self._within_memory(accumulate, needed)
        tally.merge(own)
        work.grad_norm = await self._policy.compute(self._optimizer.apply, step)
        return work

    async def _measure_all(self, samples: Sequence[Sample]) -> list[Sample]:
        measured = list(samples)
        for indices in self._cut(samples):
            results = await self._policy.compute(self._measure, [samples[index] for index in indices])
            for index, result in zip(indices, results, strict=True):
                measured[index] = result
        return measured

    async def _within_memory(self, job: Callable[[], Awaitable[T]], samples: Sequence[Sample]) -> T:
        """Start the job again with smaller micro-batches, for good, whenever memory runs out.

        All of it is repeated, since a backward pass that fails has already added to some of the gradients.
        """
        while True:
            try:
                return await job()
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                cause = describe(error)
            self._optimizer.discard_gradient()
            gc.collect()
            self._shortages += 1
            shared = [[samples[index] for index in indices] for indices in self._cut(samples) if len(indices) > 1]
            if not shared:
                raise RunError(
                    "the learner ran out of memory on a single rollout. Set policy.activation_checkpointing, or lower "
                    f"policy.logprob_chunk_size or policy.max_total_sequence_length ({cause:.200})"
                )
            self._budget = max(1, max(len(pack(batch, share=self._network.shares).token_ids) for batch in shared) // 2)
            logger.warning(
                "The learner ran out of memory, and goes on with policy.micro_batch_tokens=%d.", self._budget
            )

    def _cut(self, samples: Sequence[Sample]) -> list[list[int]]:
        share, budget = self._network.shares, self._budget
        if budget is None:
            # A long prompt must be held anyway. Room beside it lets its rollouts share it.
            longest = max((size_of(sample, share=share) for sample in samples), default=0)
            budget = max(_DEFAULT_BUDGET[self._network.device.type], longest * 3 // 2)
        return cut(samples, budget, share=share)

    def _logprobs(self, network: Network, tree: Tree) -> Logprobs:
        return tree_logprobs(network, tree, self._objective.sampling, self._settings.logprob_chunk_size)

    @torch.no_grad()
    def _reference(self, tree: Tree) -> Tensor:
        if self._objective.reference is not None:
            return self._logprobs(self._objective.reference, tree).unfiltered
        with self._policy.adapter.disable_adapter():
            return self._logprobs(self._network, tree).unfiltered

    @torch.no_grad()
    def _measure(self, samples: list[Sample]) -> list[Sample]:
        tree = pack(samples, share=self._network.shares)
        logprobs = self._logprobs(self._network, tree)

        def split(values: Tensor) -> list[tuple[float, ...]]:
            return [tuple(part.tolist()) for part in values.cpu().split([sample.num_sampled for sample in samples])]

        samples = [replace(s, prev_logprobs=part) for s, part in zip(samples, split(logprobs.policy), strict=True)]
        if self._objective.loss.use_kl_in_reward:
            kl = kl_estimate(self._objective.loss, self._reference(tree) - logprobs.unfiltered)
            samples = [replace(sample, reference_kl=part) for sample, part in zip(samples, split(kl), strict=True)]
        return samples

    def _pass(self, samples: list[Sample], totals: Totals, tally: Tally, work: _Work) -> None:
        """One micro-batch, forward and backward."""
        tree = pack(samples, share=self._network.shares)
        reference = self._reference(tree) if self._objective.loss.kl_in_loss else None
        tokens = _tokens(samples, self._logprobs(self._network, tree), reference)
        loss = policy_loss(self._objective.loss, tokens, totals)
        if loss.value.requires_grad:
            loss.value.backward()
        tally.add(tokens, loss)
        work.loss += loss.value.item()
        work.kl += loss.kl.item()
        work.nodes += len(tree.token_ids)
        work.passes += 1


def _is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _totals(samples: Sequence[Sample]) -> Totals:
    return Totals(
        tokens=sum(sample.num_sampled for sample in samples),
        samples=len(samples),
        positive_tokens=sum(sample.num_sampled for sample in samples if sample.reward > 0),
    )


def _tokens(samples: list[Sample], logprobs: Logprobs, reference: Tensor | None) -> Tokens:
    current = logprobs.policy

    def column(of: Callable[[Sample], float | Sequence[float]]) -> Tensor:
        values = np.concatenate([np.broadcast_to(of(sample), sample.num_sampled) for sample in samples])
        return torch.tensor(values, dtype=current.dtype, device=current.device)

    measured = column(lambda sample: sample.prev_logprobs is not None).bool()
    return Tokens(
        lengths=torch.tensor([sample.num_sampled for sample in samples], device=current.device),
        advantages=column(lambda sample: sample.advantage),
        current=current,
        previous=torch.where(measured, column(lambda sample: sample.prev_logprobs or 0.0), current.detach()),
        sampled=column(lambda sample: sample.logprobs),
        unfiltered=logprobs.unfiltered,
        positive=column(lambda sample: sample.reward > 0).bool(),
        reference=reference,
    )


def _finite(work: _Work) -> bool:
    return math.isfinite(work.grad_norm)


def _work_metrics(works: list[_Work]) -> Metrics:
    applied = [work for work in works if _finite(work)]
    return {
        **{
            name: fmean([getattr(work, field) for work in applied] or [0.0])
            for name, field in (("loss", "loss"), ("kl_penalty", "kl"), ("grad_norm", "grad_norm"))
        },
        "num_updates": len(applied),
        "num_nonfinite_updates": len(works) - len(applied),
        "num_micro_batches": sum(work.passes for work in works),
        "num_learner_tokens": sum(work.nodes for work in works),
    }


def _checkpoint_layers(module: torch.nn.Module) -> None:
    # Not `gradient_checkpointing_enable`, which needs training mode and so would switch dropout on.
    def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*arguments, **keywords)
            return checkpoint(forward, *arguments, use_reentrant=False, **keywords)

        return run

    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise ConfigError(f"policy.activation_checkpointing: {type(module).__name__} does not support it")
    for layer in layers:
        layer.forward = recomputed(layer.forward)
