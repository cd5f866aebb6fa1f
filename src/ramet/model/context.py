"""Context parallelism: the ranks of a group share each tree, and each holds the activations of its own nodes.

Nodes are dealt out in turn, so that every rank has its share of the prompts, and of the nodes that need logits.
Around attention the ranks exchange their nodes for heads, as in DeepSpeed-Ulysses. Each then attends over the whole
tree with some of the heads, by the kernels that one process uses. A stock recurrent layer has no such place, so each
rank runs it over the whole tree, and keeps only its input. All ranks must make the same calls in the same order.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ramet.model.attention import Attention, AttentionOptions, Indices
from ramet.model.layers import checkpointed
from ramet.model.network import Network
from ramet.model.recurrent.mixers import Mixer, Mixing, State, along_chain

MIXED_AT_ONCE = 4096
"""The most tokens for which a mixer's activations exist."""


class ContextParallelNetwork(Network):
    """Its trials at start-up are split too, so they show whether the model allows that."""

    def __init__(self, module: Any, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = group
        super().__init__(module, device=device)
        self.mixers = [_RecomputedMixer(mixer) for mixer in self.mixers]
        for mixer in self.mixers:
            mixer.attach()

    def on_tree(self, token_ids: Tensor, attention: Attention, mixing: Mixing = along_chain) -> Tensor:
        return _Split(self._group, len(token_ids)).gathered(self.on_own_nodes(token_ids, attention, mixing))

    def on_own_nodes(self, token_ids: Tensor, attention: Attention, mixing: Mixing) -> Tensor:  # -> [rows, width]
        """As `on_tree`, for this rank's nodes of the tree."""
        split = _Split(self._group, len(token_ids))

        def split_mixing(mixer: Mixer, hidden: Tensor) -> Tensor:
            return split.own(mixing(mixer, split.gathered(hidden)))

        return super().on_tree(split.own(token_ids), _SplitAttention(attention, split), split_mixing)

    def from_owners(self, compute: Callable[[Indices, Indices], Tensor], nodes: Indices, targets: Indices) -> Tensor:
        """A column for each target. `compute(rows, targets)` gives those whose nodes are rows of `on_own_nodes`.

        Every rank gets all columns, and a gradient for its own. So if all take the same loss, their gradients add up.
        """
        rows, owners = np.divmod(nodes, self._group.size())
        is_own = owners == self._group.rank()
        # A spare target gives a backward pass even to a rank that has no other.
        own = compute(np.append(rows[is_own], 0), np.append(targets[is_own], 0))[:, :-1]
        columns = self.tensor(np.flatnonzero(is_own))
        whole = own.new_zeros(len(own), len(nodes)).index_copy_(1, columns, own.detach())
        dist.all_reduce(whole, group=self._group)
        return whole.index_copy(1, columns, own)

    def _own_rows(self, of_tokens: Tensor) -> Tensor:
        return _Split(self._group, len(of_tokens)).own(of_tokens)


class _Split:
    """Node `i` is row `i // ranks` of rank `i % ranks`. All ranks have equally many rows, and the last is padding."""

    def __init__(self, group: dist.ProcessGroup, nodes: int) -> None:
        self.ranks = group.size()
        self.rank = group.rank()
        self._group = group
        self._nodes = nodes
        self._rows = math.ceil(nodes / self.ranks) + 1

    def own(self, whole: Tensor) -> Tensor:  # [nodes, ...] -> [rows, ...]
        return _padded(whole[self.rank :: self.ranks], self._rows)

    def gathered(self, own: Tensor) -> Tensor:  # [rows, ...] -> [nodes, ...]
        return self._to_nodes(own.expand(self.ranks, *own.shape))

    def to_own_heads(self, own: Tensor) -> Tensor:  # [rows, heads, width] -> [nodes, heads / ranks, width]
        return self._to_nodes(own.unflatten(1, (self.ranks, -1)).transpose(0, 1))

    def to_own_nodes(self, whole: Tensor) -> Tensor:  # [nodes, heads / ranks, width] -> [rows, heads, width]
        by_rank = _padded(whole, self._rows * self.ranks).unflatten(0, (self._rows, self.ranks)).transpose(0, 1)
        return self._exchanged(by_rank).transpose(0, 1).flatten(1, 2)

    def _to_nodes(self, by_rank: Tensor) -> Tensor:  # [ranks, rows, ...] -> [nodes, ...]
        return self._exchanged(by_rank).transpose(0, 1).flatten(0, 1)[: self._nodes]

    def _exchanged(self, by_rank: Tensor) -> Tensor:
        received: Tensor = _AllToAll.apply(by_rank, self._group)  # type: ignore[no-untyped-call]
        return received


def _padded(tensor: Tensor, length: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])


class _AllToAll(torch.autograd.Function):
    """Sends the n-th row to the n-th rank, and puts that rank's in its place. The gradient goes back the same way."""

    @staticmethod
    def forward(ctx: Any, by_rank: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_to_all(by_rank, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None


def _all_to_all(by_rank: Tensor, group: dist.ProcessGroup) -> Tensor:
    received = by_rank.new_empty(by_rank.shape)
    dist.all_to_all_single(received, by_rank.contiguous(), group=group)
    return received


class _SplitAttention:
    """Takes a rank's own rows, and runs `whole`, the attention of the whole tree, on the rank's share of the heads."""

    def __init__(self, whole: Attention, split: _Split) -> None:
        self._whole = whole
        self._split = split
        # Some rotary embeddings depend on a pass's last position, so the padding tells each rank of it.
        self.positions = split.own(whole.positions)
        self.positions[-1] = whole.positions.max()

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        split = self._split
        heads = EvenHeads(query.shape[1], key.shape[1], split.ranks)
        if options.sinks is not None:
            sinks = heads.padded(options.sinks[None, :, None]).view(split.ranks, -1)
            options = replace(options, sinks=sinks[split.rank])
        query = split.to_own_heads(heads.padded(query))
        key = split.to_own_heads(heads.repeated(key))
        value = split.to_own_heads(heads.repeated(value))
        return heads.unpadded(split.to_own_nodes(self._whole(layer, query, key, value, options)))


class EvenHeads:
    """Makes any numbers of heads divide among the ranks. Tensors are [rows, heads, width].

    Key-value heads are repeated until they do. The query heads of each are padded until they divide among its copies.
    """

    def __init__(self, heads: int, kv_heads: int, ranks: int) -> None:
        self._kv_heads = kv_heads
        self.copies = ranks // math.gcd(ranks, kv_heads)
        self._group_size = heads // kv_heads
        self._padding = -self._group_size % self.copies
        self.query_growth = 1 + self._padding / self._group_size

    def repeated(self, key: Tensor) -> Tensor:
        return key[:, :, None].expand(-1, -1, self.copies, -1).flatten(1, 2)

    def padded(self, query: Tensor) -> Tensor:
        if not self._padding:
            return query
        return pad(query.unflatten(1, (self._kv_heads, -1)), (0, 0, 0, self._padding)).flatten(1, 2)

    def unpadded(self, output: Tensor) -> Tensor:
        groups: Tensor = output.unflatten(1, (self._kv_heads, -1))
        return groups[:, :, : self._group_size].flatten(1, 2)


class _RecomputedMixer(Mixer):
    """The backward pass computes it again, for a few of the tree's pieces at a time."""

    def __init__(self, mixer: Mixer) -> None:
        self.layer = mixer.layer
        self._run = checkpointed(mixer)

    def __call__(self, hidden: Tensor, state: State) -> tuple[Tensor, State]:
        size = max(1, MIXED_AT_ONCE // hidden.shape[1])
        states = {name: tensor.split(size) for name, tensor in state.items()}
        outputs, finals = [], []
        for index, part in enumerate(hidden.split(size)):
            output, final = self._run(part, {name: parts[index] for name, parts in states.items()})
            outputs.append(output)
            finals.append({name: tensor.clone() for name, tensor in final.items()})  # A view would keep far more.
        return torch.cat(outputs), {name: torch.cat([final[name] for final in finals]) for name in finals[0]}
