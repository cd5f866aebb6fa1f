"""What the learner needs of a GPU's memory, and what it does with the rest.

These are estimates from the model's shape. A pass that runs out of memory all the same is tried again in smaller parts.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch

from ramet.errors import ConfigError
from ramet.learner.base import LearnerJob
from ramet.learner.settings import LearnerSettings
from ramet.model.context import MIXED_AT_ONCE, EvenHeads
from ramet.model.devices import GIB
from ramet.model.flash import MAX_GATHERED_KEYS
from ramet.model.footprint import Footprint
from ramet.model.loading import precision_of
from ramet.model.settings import ModelSettings

_LARGEST_MICRO_BATCH = 32_768
"""Larger ones are no faster."""
_SMALLEST_MICRO_BATCH = 4096
"""With smaller ones the GPU waits for the host, which costs more than computing layers again."""
_PLAIN_BYTES_PER_LOGIT = 16
_MIXER_PADDING = 1.5
_MIXER_COPIES = 8
"""Of a running mixer's input, its output and their gradients, as they are gathered and put in order."""
_SHARDED_SHARE = 0.75
"""Ranks spend only this much of their memory on speed, as one that runs out sets all of them back."""


@dataclass(frozen=True, slots=True)
class Recomputed:
    """What a backward pass computes again, in place of keeping it."""

    layers: int
    logits: bool = True


@dataclass(frozen=True, slots=True)
class State:
    """The bytes that one process holds on its GPU, whatever the batch."""

    weights: int
    """This includes the float32 master weights and the reference model."""
    optimizer: int
    gradients: int
    """These exist only during an update."""

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.gradients


def state_of(model: Footprint, settings: LearnerSettings, *, has_reference: bool) -> State:
    reference = has_reference * model.weight_bytes
    in_float32 = 4 * model.trained_parameters
    mesh = settings.dtensor_v2_cfg
    if not mesh.enabled:
        copies = in_float32 if model.itemsize < 4 else 0
        return State(model.weight_bytes + copies + reference, 2 * in_float32, in_float32)
    # The embeddings and the head are whole during a pass, the reference's too, and so is the running layer.
    embeddings = model.vocabulary * model.hidden_size
    shards = max(mesh.tensor_parallel_size, mesh.expert_parallel_size)
    layer = (model.parameters - embeddings) // model.layers // shards
    gathered = (8 + 2 * model.itemsize * has_reference) * embeddings + 10 * layer
    if mesh.cpu_offload:
        return State(gathered, 0, 0)
    ranks = mesh.world_size
    frozen = (model.parameters - model.trained_parameters) * model.itemsize + reference
    return State((in_float32 + frozen) // ranks + gathered, 2 * in_float32 // ranks, in_float32 // ranks)


@dataclass(frozen=True, slots=True)
class Activations:
    """Fits passes into the bytes of `memory` that the state leaves."""

    model: Footprint
    settings: LearnerSettings
    memory: int
    needs_distribution: bool = False
    """Top-k, top-p and the entropy bonus need every token's probability, which the fused head does not give."""

    @property
    def longest_rollout(self) -> int:
        """The most distinct tokens that any pass can have."""
        return self._most_tokens(self.leanest, self.memory)

    @property
    def leanest(self) -> Recomputed:
        return self._options()[-1]

    @property
    def micro_batch_tokens(self) -> int:
        if self.settings.micro_batch_tokens is not None:
            return self.settings.micro_batch_tokens
        fastest = self._most_tokens(self._options()[0], self._spendable)
        smallest, largest = self._ranks * _SMALLEST_MICRO_BATCH, self._ranks * _LARGEST_MICRO_BATCH
        return max(1, min(max(fastest, smallest), largest, self.longest_rollout))

    def recomputed(self, tokens: int, prompt_tokens: int = 0) -> Recomputed:
        """The least recomputation that lets a pass fit. A shared prompt keeps its keys, values and their gradients."""
        memory = self._spendable - 2 * prompt_tokens * self.model.kv_bytes // self._ranks
        return next((option for option in self._options() if self.needed(tokens, option) <= memory), self.leanest)

    def needed(self, tokens: int, recomputed: Recomputed) -> int:
        model = self.model
        # The layer that the backward pass has reached holds its activations and their gradients.
        held_layers = model.layers - recomputed.layers + 2
        per_token = held_layers * self._layer_bytes()
        per_token += recomputed.layers * model.hidden_size * model.itemsize
        per_token += 0 if recomputed.logits else model.vocabulary * model.itemsize
        merged_experts = held_layers * model.merged_bytes // self.settings.dtensor_v2_cfg.expert_parallel_size
        fixed = self._workspace() + merged_experts
        return fixed + tokens * per_token // self._ranks + self._mixing_bytes(tokens, recomputed)

    def _layer_bytes(self) -> int:
        """What a layer keeps for one of a rank's own tokens."""
        model, tensor = self.model, self.settings.dtensor_v2_cfg.tensor_parallel_size
        if self._ranks == 1:
            return model.layer_bytes // tensor
        heads = EvenHeads(max(1, model.heads // tensor), max(1, model.kv_heads // tensor), self._ranks)
        # Attention keeps its queries and results as they are between the exchanges, and the next product its input.
        queries = model.query_bytes * (2 * heads.query_growth - 1)
        keys = model.kv_bytes / model.layers * (heads.copies - 1)
        return int(model.layer_bytes - model.mixer_bytes / model.layers + queries + keys) // tensor

    def _mixing_bytes(self, tokens: int, recomputed: Recomputed) -> int:
        """Each context-parallel rank runs a mixer over the whole tree, and so this does not fall with their number."""
        model = self.model
        if self._ranks == 1 or not model.mixers:
            return 0
        kept_inputs = model.mixers * (1 - recomputed.layers / model.layers) * _MIXER_PADDING
        inputs = (kept_inputs + _MIXER_COPIES) * tokens * model.hidden_size * model.itemsize
        return int(inputs) + 2 * min(tokens, MIXED_AT_ONCE) * model.mixer_bytes // model.mixers

    def _workspace(self) -> int:
        """The head, attention and the embeddings take turns in it, while the head's gradient waits for the last."""
        model = self.model
        head_gradient = 0 if model.is_adapted else model.vocabulary * model.hidden_size * model.itemsize
        bytes_per_logit = 2 * model.itemsize if self._has_fused_head else _PLAIN_BYTES_PER_LOGIT
        logits = self.settings.logprob_chunk_size * model.vocabulary * bytes_per_logit
        attention = MAX_GATHERED_KEYS * (3 * model.kv_bytes // model.layers + 2 * model.query_bytes)
        return head_gradient + max(logits + head_gradient, attention, 2 * head_gradient)

    @property
    def _ranks(self) -> int:
        """Those that share a pass's tokens."""
        return self.settings.dtensor_v2_cfg.context_parallel_size

    @property
    def _spendable(self) -> int:
        return int(self.memory * _SHARDED_SHARE) if self.settings.dtensor_v2_cfg.enabled else self.memory

    @property
    def _has_fused_head(self) -> bool:
        may_fuse = self.model.itemsize == 2 and self.settings.dtensor_v2_cfg.keeps_layers_whole
        return may_fuse and not self.needs_distribution

    def _options(self) -> list[Recomputed]:
        """The choices of recomputation that the settings allow, from the fastest to the smallest."""
        choice = self.settings.activation_checkpointing
        if choice:
            return [Recomputed(self.model.layers)]
        most = self.model.layers if choice is None and self.model.can_recompute else 0
        options = [Recomputed(count) for count in range(most + 1)]
        return [Recomputed(0, logits=False), *options] if self._has_fused_head else options

    def _most_tokens(self, recomputed: Recomputed, memory: int) -> int:
        return bisect_left(range(1, 1 << 24), True, key=lambda tokens: self.needed(tokens, recomputed) > memory)


def footprint_on_gpu(module: Any, settings: ModelSettings, *, fused: bool = True) -> Footprint:
    dtype = getattr(torch, precision_of(settings, torch.device("cuda")))
    return Footprint.of(module, dtype, settings.lora, fused=fused)


def fit(job: LearnerJob, module: Any, memory: int) -> tuple[State, Activations]:
    """Plan for `memory` bytes on each GPU. Raises `ConfigError` if a rollout of `job.rollout_tokens` does not fit."""
    model = footprint_on_gpu(module, job.model, fused=job.learner.dtensor_v2_cfg.keeps_layers_whole)
    state = state_of(model, job.learner, has_reference=job.needs_reference)
    needs_distribution = job.sampling.truncates or job.loss.entropy_coef > 0
    activations = Activations(model, job.learner, memory - state.total, needs_distribution)
    rollout = activations.needed(job.rollout_tokens, activations.leanest)
    if rollout > activations.memory:
        raise ConfigError(
            f"{job.model.model_name} cannot be trained in the {max(0, memory) / GIB:.1f} GiB that a GPU has for the "
            f"learner: weights, gradients and optimiser take {state.total / GIB:.1f} GiB, and a rollout of "
            f"{job.rollout_tokens:,} tokens takes {rollout / GIB:.1f}"
        )
    return state, activations
