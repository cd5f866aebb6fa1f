"""The passes over one micro-batch: forward to measure it, or forward and backward to add to the gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import ConfigError
from ramet.learner.fused import fused_forwards
from ramet.learner.logprobs import Logprobs, tree_logprobs
from ramet.learner.loss import Tokens, Totals, kl_estimate, policy_loss
from ramet.learner.prefix import Prefixes
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.learner.tally import Tally
from ramet.learner.tree import Tree, pack
from ramet.model.layers import computing_with
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Sample, Sampling, Turn

# What a rank without work runs, since the others need its shards in every pass.
_FILLER = Sample((Turn((0, 1), (0,), (0.0,), (0,), "length"),), reward=0.0, advantage=0.0)


@dataclass(frozen=True, slots=True)
class Objective:
    """What the learner optimises: the loss, on the sampler's distribution, with a reference if there is a KL term.

    A policy with an adapter needs none, as its reference is itself without the adapter.
    """

    loss: LossSettings
    sampling: Sampling
    reference: Network | None = None


@dataclass(slots=True)
class Work:
    """The sums of one optimiser update."""

    tally: Tally
    loss: float = 0.0
    kl: float = 0.0
    nodes: int = 0
    passes: int = 0
    grad_norm: float = 0.0

    def merge(self, other: "Work") -> None:
        self.tally.merge(other.tally)
        self.loss += other.loss
        self.kl += other.kl
        self.nodes += other.nodes
        self.passes += other.passes


class Passes:
    """An empty micro-batch goes through the model as any other does, and adds nothing."""

    def __init__(self, policy: Policy, settings: LearnerSettings, objective: Objective) -> None:
        self._policy = policy
        self._network = policy.network
        self._chunk_size = settings.logprob_chunk_size
        self._objective = objective
        self._forwards = {**fused_forwards(self._network.module)}
        if objective.reference is not None:
            self._forwards |= fused_forwards(objective.reference.module)
        if settings.activation_checkpointing:
            _checkpoint_layers(self._network.module)

    def measure(self, samples: list[Sample], prefixes: Prefixes) -> list[Sample]:
        with torch.no_grad(), computing_with(self._forwards):
            measured = self._measure(samples or [_FILLER], prefixes)
            prefixes.advance()
        return measured[: len(samples)]

    def learn(self, samples: list[Sample], totals: Totals, work: Work, prefixes: Prefixes | None = None) -> None:
        with computing_with(self._forwards):
            self._learn(samples, totals, work, prefixes := prefixes or Prefixes())
            work.nodes -= prefixes.advance()

    def _measure(self, samples: list[Sample], prefixes: Prefixes) -> list[Sample]:
        tree = pack(samples, share=self._network.shares)
        logprobs = self._logprobs("policy", self._network, tree, prefixes)

        def split(values: Tensor) -> list[tuple[float, ...]]:
            return [tuple(part.tolist()) for part in values.cpu().split([sample.num_sampled for sample in samples])]

        samples = [replace(s, prev_logprobs=part) for s, part in zip(samples, split(logprobs.policy), strict=True)]
        if self._objective.loss.use_kl_in_reward:
            kl = kl_estimate(self._objective.loss, self._reference(tree, prefixes) - logprobs.unfiltered)
            samples = [replace(sample, reference_kl=part) for sample, part in zip(samples, split(kl), strict=True)]
        return samples

    def _learn(self, samples: list[Sample], totals: Totals, work: Work, prefixes: Prefixes) -> None:
        tree = pack(samples or [_FILLER], share=self._network.shares)
        reference = self._reference(tree, prefixes) if self._objective.loss.kl_in_loss else None
        logprobs = self._logprobs("policy", self._network, tree, prefixes)
        if not samples:
            if logprobs.unfiltered.requires_grad:
                logprobs.unfiltered.backward(torch.zeros_like(logprobs.unfiltered))
            return
        tokens = _tokens(samples, logprobs, reference)
        loss = policy_loss(self._objective.loss, tokens, totals)
        if loss.value.requires_grad:
            loss.value.backward()
        work.tally.add(tokens, loss)
        work.loss += loss.value.item()
        work.kl += loss.kl.item()
        work.nodes += len(tree.token_ids)
        work.passes += 1

    def _logprobs(self, role: str, network: Network, tree: Tree, prefixes: Prefixes) -> Logprobs:
        return tree_logprobs(network, tree, prefixes.longest(role, network), self._objective.sampling, self._chunk_size)

    @torch.no_grad()
    def _reference(self, tree: Tree, prefixes: Prefixes) -> Tensor:
        if self._objective.reference is not None:
            return self._logprobs("reference", self._objective.reference, tree, prefixes).unfiltered
        with self._policy.adapter.disable_adapter():
            return self._logprobs("reference", self._network, tree, prefixes).unfiltered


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
