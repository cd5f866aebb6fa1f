"""The passes over one micro-batch: forward to measure it, or forward and backward to add to the gradient."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import ConfigError
from ramet.ids import Ids
from ramet.learner.fused import fused_forwards
from ramet.learner.logprobs import Logprobs, Scoring, tree_logprobs
from ramet.learner.loss import Loss, Tokens, Totals, kl_estimate, policy_loss
from ramet.learner.memory import Recomputed
from ramet.learner.metrics import MetricAccumulator
from ramet.learner.prefix import Prefixes
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.learner.sliced_head import sliceable_weight
from ramet.learner.tokens import custom_losses, tokens_of
from ramet.learner.tree import Tree, pack
from ramet.model.layers import checkpointed, computing_with
from ramet.model.multimodal import text_layers
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Sample, Sampling, Turn
from ramet.runtime.hooks import Hook


@dataclass(frozen=True, slots=True)
class Objective:
    """What the learner optimises: the loss, on the sampler's distribution, with a reference if there is a KL term.

    A policy with an adapter needs none, as its reference is itself without the adapter.
    """

    loss: LossSettings
    sampling: Sampling
    reference: Network | None = None
    custom_loss: Hook | None = None


class Measured(NamedTuple):
    """As in `Sample`."""

    prev_logprobs: Sequence[float]
    reference_kl: Sequence[float] | None = None


@dataclass(slots=True)
class Work:
    """The sums of one optimiser update."""

    accumulator: MetricAccumulator
    loss: float = 0.0
    kl: float = 0.0
    nodes: int = 0
    passes: int = 0
    grad_norm: float = 0.0
    peak_bytes: int = 0
    _losses: list[Tensor] = field(default_factory=list)

    @property
    def applied(self) -> bool:
        return math.isfinite(self.grad_norm)

    def add(self, tokens: Tokens, loss: Loss, nodes: int) -> None:
        """Nothing is read from the device before `to_host`, so the host prepares a pass while the last one runs."""
        self.accumulator.add(tokens, loss)
        self._losses.append(torch.stack([loss.value.detach(), loss.kl]))
        self.nodes += nodes
        self.passes += 1

    def to_host(self) -> None:
        self.accumulator.to_host()
        if self._losses:
            self.loss, self.kl = torch.stack(self._losses).double().sum(0).tolist()
            self._losses = []

    def merge(self, other: "Work") -> None:
        self.accumulator.merge(other.accumulator)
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
        self._forwards: dict[Module, Callable[..., Any]] = {}
        self._sliceable: dict[Network, Tensor | None] = {}
        for network in filter(None, (self._network, objective.reference)):
            self._sliceable[network] = sliceable_weight(network)
            self._forwards |= {**fused_forwards(network.module), **network.fast.forwards}
        module = self._network.module
        self.layers = [layer for layer in text_layers(module) if isinstance(layer, GradientCheckpointingLayer)]
        if settings.activation_checkpointing and not self.layers:
            raise ConfigError(f"policy.activation_checkpointing: {type(module).__name__} does not support it")
        self.recomputed = Recomputed(len(self.layers) if settings.activation_checkpointing else 0)

    def measure(self, samples: list[Sample], prefixes: Prefixes) -> list[Measured]:
        with torch.no_grad(), computing_with(self._forwards):
            measured = self._measure(samples or [_filler(prefixes)], prefixes)
            prefixes.advance()
        return measured[: len(samples)]

    def learn(self, samples: list[Sample], totals: Totals, work: Work, prefixes: Prefixes) -> None:
        # The first layers, whose activations would otherwise be held longest. Transformers' own switch for this needs
        # training mode, and so would turn dropout on.
        recomputed = {layer: checkpointed(layer.forward) for layer in self.layers[: self.recomputed.layers]}
        with computing_with(self._forwards | recomputed):
            self._learn(samples, totals, work, prefixes)
            prefixes.advance()

    def _measure(self, samples: list[Sample], prefixes: Prefixes) -> list[Measured]:
        tree = pack(samples, share=self._network.runs_trees)
        logprobs = self._logprobs("policy", self._network, tree, prefixes)

        def split(values: Tensor) -> list[Sequence[float]]:
            parts = values.cpu().split([sample.num_sampled for sample in samples])
            return [array("d", part.tolist()) for part in parts]

        if not self._objective.loss.use_kl_in_reward:
            return [Measured(part) for part in split(logprobs.policy)]
        kl = kl_estimate(self._objective.loss, self._reference(tree, prefixes) - logprobs.unfiltered)
        return [Measured(*parts) for parts in zip(split(logprobs.policy), split(kl), strict=True)]

    def _learn(self, samples: list[Sample], totals: Totals, work: Work, prefixes: Prefixes) -> None:
        tree = pack(samples or [_filler(prefixes)], share=self._network.runs_trees)
        reference = self._reference(tree, prefixes) if self._objective.loss.kl_in_loss else None
        logprobs = self._logprobs("policy", self._network, tree, prefixes)
        if not samples:
            if logprobs.unfiltered.requires_grad:
                logprobs.unfiltered.backward(torch.zeros_like(logprobs.unfiltered))
            return
        tokens = tokens_of(samples, logprobs, reference)
        hook = self._objective.custom_loss
        loss = policy_loss(self._objective.loss, tokens, totals, custom_losses(hook, samples, tokens) if hook else None)
        if loss.value.requires_grad:
            loss.value.backward()
        work.add(tokens, loss, len(tree.token_ids) - prefixes.taken_over)

    def _logprobs(self, role: str, network: Network, tree: Tree, prefixes: Prefixes) -> Logprobs:
        prefix = prefixes.longest(role, network, tree.routes)
        scoring = Scoring(
            self._objective.sampling,
            self._chunk_size,
            keep_logits=not self.recomputed.logits,
            with_entropy=role == "policy" and self._objective.loss.entropy_coef > 0,
            sliceable_weight=self._sliceable[network],
        )
        return tree_logprobs(network, tree, prefix, scoring)

    @torch.no_grad()
    def _reference(self, tree: Tree, prefixes: Prefixes) -> Tensor:
        tree = replace(tree, routes=None)  # The reference is a fixed distribution, with its own choice of experts.
        if self._objective.reference is not None:
            return self._logprobs("reference", self._objective.reference, tree, prefixes).unfiltered
        with self._policy.adapter.disable_adapter():
            return self._logprobs("reference", self._network, tree, prefixes).unfiltered


def _filler(prefixes: Prefixes) -> Sample:
    """What a rank without work runs, since the others need its shards in every pass."""
    turn = Turn(Ids((*prefixes.token_ids, 0, 1)), Ids((0,)), (0.0,), (0,), "length")
    return Sample((turn,), reward=0.0, advantage=0.0)
