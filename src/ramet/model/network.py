"""A stock causal language model, split at its output head so that logits are made only where they are needed."""

import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet.errors import describe
from ramet.model.attention import IMPLEMENTATION, Attention, AttentionOptions, Segment, Store, TreeAttention
from ramet.model.devices import is_gpu, upload
from ramet.model.flash import flash_attention
from ramet.model.head import Head
from ramet.model.indexers import settle_ties
from ramet.model.layers import Forwards
from ramet.model.recurrent.mixers import Mixer, Mixing, State, along_chain, find_mixers, mixing_with
from ramet.model.recurrent.tree import SHORTEST_PIECE, Kept, Read, TreeMixing, parents_in
from ramet.model.recurrent.trial import MixerTrial
from ramet.model.routing import Routers, Routes, replaying
from ramet.model.survey import AttentionKind, survey_attention
from ramet.model.tiles import TiledAttention

logger = logging.getLogger(__name__)

_TREE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_TOKENWISE_LAYERS = {"mlp", "moe"}
_MIXER_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}


@dataclass(frozen=True, slots=True)
class FastPaths:
    """The fast paths of a GPU that have passed their trial."""

    flash: bool = False
    head: bool = False
    forwards: Forwards = field(default_factory=dict)
    """Whoever runs a pass swaps these into the layers, until its backward pass is over."""
    triton: bool = False
    """Whether an engine may try its own kernels."""


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    width: int
    value_width: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * (self.width + self.value_width) * self.dtype.itemsize


class Network:
    """Runs a `module` on prefix trees if it is asked to and the module proves able; `runs_trees` tells which.

    `device` is where it computes, for a module whose weights are offloaded.
    """

    def __init__(self, module: Any, *, share: bool = True, device: torch.device | None = None) -> None:
        # Evaluation mode for good: with dropout, the learner's distribution would not be the sampler's.
        self.module = module.eval()
        self.device: torch.device = device or module.device
        self.attention_kinds: set[AttentionKind] = set()
        self.runs_trees = False
        self.mixers: list[Mixer] = []
        self._shares_mixers = True
        self.fast = FastPaths()
        self.routers: Routers | None = None
        """With router replay."""
        with torch.no_grad():
            mixers = find_mixers(module)
            obstacle = self._survey(mixers)
            self.head = Head(module, self.tensor([3, 4]))
            if obstacle:
                settle_ties(module, lambda length: self.on_sequence(self.tensor(np.resize(self.trial_ids, length))))
            elif share:
                obstacle = self._switch_to_trees(mixers)
        if obstacle and share:
            logger.warning(
                "%s cannot run on a prefix tree: %s. Sequences are batched but share no tokens, which is slower.",
                type(module).__name__,
                obstacle,
            )

    @cached_property
    def runs_prefix_passes(self) -> bool:
        """Whether a prefix can have a pass of its own. Some rotary embeddings depend on a pass's last position."""
        kinds = " ".join(str(getattr(layer, "rope_type", "")) for layer in self.module.modules())
        return self.runs_trees and self._shares_mixers and "longrope" not in kinds and "dynamic" not in kinds

    @property
    def vocabulary(self) -> int:
        return int(self.module.config.get_text_config().vocab_size)

    @property
    def trial_ids(self) -> list[int]:
        """Ten ordinary tokens. The first ids are often special ones, whose huge activations round badly."""
        return [(self.vocabulary // 2 + offset) % self.vocabulary for offset in range(10)]

    def tensor(self, values: Any) -> Tensor:
        return upload(values, self.device)

    def attention(self, runs: Sequence[Segment], store: Store | None = None) -> Attention:
        """Attention for a tree whose nodes are in depth-first order."""
        return self.path_attention(runs, store) if is_gpu(self.device) else TiledAttention(runs, store)

    def path_attention(self, runs: Sequence[Segment], store: Store | None = None) -> Attention:
        """Attention for paths whose keys lie anywhere, as they do in a cache."""
        kind = flash_attention if self.fast.flash else TreeAttention
        return kind(runs, self.device, store)

    def mixing(self, runs: Sequence[Segment], read: Read | None = None, kept: Kept | None = None) -> Mixing:
        """The recurrent layers' way through a tree whose nodes are in depth-first order."""
        if not self.mixers:
            return along_chain
        shortest_piece = SHORTEST_PIECE if self._shares_mixers else math.inf
        return TreeMixing(parents_in(runs), self.device, read, kept, shortest_piece)

    def replaying(self, routes: Routes | None) -> AbstractContextManager[None]:
        """The pass in the block uses these experts. Without them, or without router replay, it chooses its own."""
        if routes is None or self.routers is None:
            return nullcontext()
        return replaying(self._own_rows(upload(routes, self.device, self.routers.dtype)))

    @torch.no_grad()
    def attention_shapes(self) -> list[AttentionShape]:
        """The shape of each attention call of a forward pass, in order."""
        recorder = _ShapeRecorder(self.tensor([0]))
        self.on_tree(self.tensor([0]), recorder)
        return recorder.shapes

    def example_states(self) -> dict[Mixer, State]:
        width = self.module.get_input_embeddings().weight.shape[-1]
        return {mixer: mixer.example_state(width) for mixer in self.mixers}

    def on_chain(self, token_ids: Sequence[int]) -> Tensor:  # -> [tokens, width]
        """The head's input at each token of one sequence."""
        ids = self.tensor(token_ids)
        runs = [Segment(np.arange(len(token_ids)), len(token_ids))]
        return self.on_tree(ids, self.attention(runs)) if self.runs_trees else self.on_sequence(ids)[0]

    def on_tree(self, token_ids: Tensor, attention: Attention, mixing: Mixing = along_chain) -> Tensor:
        """The head's input [tokens, width] at each token of a tree."""
        with mixing_with(mixing):
            return self.on_sequence(token_ids, **_tree_arguments(attention))[0]

    def on_sequence(self, token_ids: Tensor, **arguments: Any) -> tuple[Tensor, Any]:  # [tokens] -> [tokens, width]
        hidden, output = self.on_batch(token_ids[None], **arguments)
        return hidden.squeeze(0), output

    def on_batch(self, token_ids: Tensor, **arguments: Any) -> tuple[Tensor, Any]:  # [sequences, tokens]
        """The head's input at each token, and the module's output, whose logits are empty."""
        seen = []

        def withhold(_: Any, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0])
            return inputs[0][:1, :0]  # A DTensor cannot be reshaped to several empty sequences.

        with self.head.layer.register_forward_pre_hook(withhold):
            output = self.module(input_ids=token_ids, **{"use_cache": False, **arguments})
        return seen[0], output

    def logits(self, hidden: Tensor) -> Tensor:  # [tokens, width] -> [tokens, vocabulary]
        return self.head(hidden)

    def _own_rows(self, of_tokens: Tensor) -> Tensor:
        """The rows that this process computes."""
        return of_tokens

    def _survey(self, mixers: list[Mixer]) -> str | None:
        """Learn what the attention layers do, or return what keeps them off a tree."""
        config = self.module.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ()
        mixed = {mixer.layer.layer_idx for mixer in mixers}
        unknown = {kind for index, kind in enumerate(kinds) if index not in mixed or kind not in _MIXER_LAYERS}
        other_layers = sorted(unknown - _TREE_LAYERS - _TOKENWISE_LAYERS)
        if other_layers or (getattr(self.module, "_is_stateful", False) and not mixers):
            return f"it has {' and '.join(other_layers) or 'recurrent'} layers of an unknown form"
        # Hybrids seldom declare it, so for them the trial decides.
        if not mixers and not self.module.is_backend_compatible():
            return "its attention cannot be replaced"
        try:
            self.attention_kinds = survey_attention(self.module, self.tensor([3, 4]))
        except Exception as error:
            return f"a survey of its attention failed ({describe(error)})"
        if any(kind.is_capped for kind in self.attention_kinds):
            self.module.set_attn_implementation("eager")  # SDPA would leave the cap out.
        return None

    def _switch_to_trees(self, mixers: list[Mixer]) -> str | None:
        """Switch to tree attention if that gives the module's own results. Otherwise return what stands in the way."""
        token_ids = self.tensor(self.trial_ids)
        runs = [Segment(np.arange(7), 7), Segment(np.array([0, 1, 2, 7, 8, 9]), 3)]
        branch = self.tensor(runs[1].path)
        expected = self.on_sequence(token_ids[branch])[0]
        original = self.module.config._attn_implementation
        mixing = MixerTrial(parents_in(runs), self.device)
        for mixer in mixers:
            mixer.attach()
        try:
            self.module.set_attn_implementation(IMPLEMENTATION)
            if self.module.config.get_text_config()._attn_implementation != IMPLEMENTATION:
                return "its attention cannot be replaced"
            found = self.on_tree(token_ids, self.attention(runs), mixing)[branch]
            if not mixing.carries_values:
                return "its recurrent layers do not continue from a saved state"
            self._shares_mixers = mixing.carries_gradients
            is_exact = found.dtype == torch.float32 and not (mixers and is_gpu(self.device))
            rounding = 1e-4 if is_exact else 0.1
            self.runs_trees = bool((found - expected).norm() <= rounding * expected.norm())
            return None if self.runs_trees else "a trial tree gave other values than a plain pass"
        except Exception as error:
            return f"a trial tree failed ({describe(error)})"
        finally:
            if self.runs_trees:
                self.mixers = mixers
            else:
                self.module.set_attn_implementation(original)
                for mixer in mixers:
                    mixer.detach()


class _ShapeRecorder:
    """The attention of a single token, which is its value."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions
        self.shapes: list[AttentionShape] = []

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        heads, kv_heads = query.shape[1], key.shape[1]
        self.shapes.append(AttentionShape(heads, kv_heads, key.shape[2], value.shape[2], key.dtype))
        return value.repeat_interleave(heads // kv_heads, dim=1)


def _tree_arguments(attention: Attention) -> dict[str, Any]:
    return {"position_ids": attention.positions[None], "tree_attention": attention}
