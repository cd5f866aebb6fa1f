"""Attention over a prefix tree, plugged into stock models through `AttentionInterface`.

A token attends to its ancestors and to itself. The tokens of a forward pass are cut into blocks of neighbours, and
each block gets only the keys on its own paths, so the work follows the paths and not the square of the tree.

Along a long path, the blocks' keys and masks together would still grow with that square. They are then made for one
block at a time, and made again in the backward pass, so that memory stays linear in the tree.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ramet.model.devices import is_gpu, upload
from ramet.model.layers import checkpointed

IMPLEMENTATION = "ramet_tree"

Indices: TypeAlias = NDArray[np.int64]
Depths = TypeVar("Depths", Indices, Tensor)
KeyValues: TypeAlias = tuple[Tensor, Tensor]
Store: TypeAlias = Callable[[object, Tensor, Tensor], KeyValues]
"""Takes a layer with its new keys and values, and returns all the keys and values that the paths index."""

# Costs in query-key pairs: fetching one key, and making one attention call.
FETCH_COST = 8
_CALL_COST = {"cpu": 1 << 12, "gpu": 1 << 20}
_MAX_RUN = {"cpu": 128, "gpu": 1024}
_MAX_QUERIES = {"cpu": 256, "gpu": 1024}
# The most keys, over all blocks, that are kept from layer to layer and for the backward pass.
_KEPT_KEYS, _KEPT_KEYS_PER_TOKEN = 1 << 14, 4
# The most scores that are written out at once.
_MAX_SCORES = 1 << 26


@dataclass(frozen=True, slots=True)
class Segment:
    """Consecutive tokens of one sequence: the last `length` nodes of `path`, which lists key indices from the root."""

    path: Indices
    length: int

    @property
    def depths(self) -> Indices:
        return np.arange(len(self.path) - self.length, len(self.path))


@dataclass(frozen=True, slots=True)
class Reach:
    """How far back along its path a token attends."""

    window: int | None = None
    """It sees so many tokens, with itself as the last."""
    chunk: int | None = None
    """Paths are cut into chunks of this length, and it sees only its own."""

    @property
    def is_limited(self) -> bool:
        return bool(self.window or self.chunk)

    def oldest(self, depths: Depths) -> Depths:
        """The depth of the first key that a query at each depth sees."""
        if self.chunk:
            return depths - depths % self.chunk
        if self.window:
            return (depths - self.window + 1).clip(0)
        return depths * 0


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    """What a layer asks of its attention."""

    scale: float | None = None
    reach: Reach = Reach()
    softcap: float | None = None
    """Scores become `softcap * tanh(score / softcap)`."""
    sinks: Tensor | None = None  # [heads]
    """For each head, a score that takes its share of the softmax and has no value."""

    @property
    def is_plain_softmax(self) -> bool:
        return self.softcap is None and self.sinks is None


class Attention(Protocol):
    """The attention of one forward pass, which every layer calls."""

    positions: Tensor  # [tokens]

    def __call__(
        self,
        layer: object,
        query: Tensor,  # [tokens, heads, width]
        key: Tensor,  # [tokens, kv_heads, width]
        value: Tensor,  # [tokens, kv_heads, value_width]
        options: AttentionOptions,
    ) -> Tensor: ...  # [tokens, heads, value_width]


def common_length(first: Indices, second: Indices) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class _Block:
    """Neighbouring runs, which one attention call serves."""

    def __init__(self) -> None:
        self.runs: list[tuple[Segment, int]] = []
        self.num_queries = 0
        self.num_keys = 0

    def add(self, run: Segment, shared: int) -> None:
        """Add a run whose first `shared` keys are those of the run before it."""
        self.runs.append((run, shared))
        self.num_queries += run.length
        self.num_keys += len(run.path) - shared

    def keys(self) -> Indices:
        return np.concatenate([run.path[shared:] for run, shared in self.runs])

    def mask(self, reach: Reach, like: Tensor) -> Tensor:  # [queries, keys]
        """Additive, since SDPA would convert a boolean one once per layer and keep every copy for the backward pass."""
        # Every query sees the first `trunk` keys.
        starts = [len(run.path) - run.length for run, _ in self.runs]
        forks = [shared for _, shared in self.runs[1:]]
        trunk = 0 if reach.is_limited else min(*starts, *forks, self.num_keys)
        key_depths = np.concatenate([np.arange(max(shared, trunk), len(run.path)) for run, shared in self.runs])
        on_path = np.zeros(len(key_depths), dtype=bool)
        rows = []
        start = 0
        for run, shared in self.runs:
            end = start + len(run.path) - max(shared, trunk)
            on_path &= key_depths < shared
            on_path[start:end] = True
            depths = run.depths[:, None]
            rows.append(on_path & (key_depths <= depths) & (key_depths >= reach.oldest(depths)))
            start = end
        mask = like.new_zeros(self.num_queries, self.num_keys)
        mask[:, trunk:].masked_fill_(upload(~np.concatenate(rows), like.device, torch.bool), -torch.inf)
        return mask


def _cost(queries: int, keys: int) -> int:
    return keys * (queries + FETCH_COST)


def _shorten(runs: Sequence[Segment], limit: int) -> Iterator[Segment]:
    for run in runs:
        for start in range(len(run.path) - run.length, len(run.path), limit):
            path = run.path[: start + limit]
            yield Segment(path, len(path) - start)


def _blocks(runs: Sequence[Segment], device_type: str) -> list[_Block]:
    """Let each run join the block before it, unless a call of its own is cheaper."""
    blocks: list[_Block] = []
    for run in _shorten(runs, _MAX_RUN[device_type]):
        if blocks:
            block = blocks[-1]
            shared = common_length(block.runs[-1][0].path, run.path)
            together = _cost(block.num_queries + run.length, block.num_keys + len(run.path) - shared)
            apart = _cost(block.num_queries, block.num_keys) + _cost(run.length, len(run.path))
            fits = block.num_queries + run.length <= _MAX_QUERIES[device_type]
            if fits and together <= apart + _CALL_COST[device_type]:
                block.add(run, shared)
                continue
        blocks.append(_Block())
        blocks[-1].add(run, 0)
    return blocks


class TreeAttention:
    """The pass's tokens are those of `runs`, in order. Paths index these, unless there is a `store`."""

    def __init__(self, runs: Sequence[Segment], device: torch.device, store: Store | None = None) -> None:
        self.positions = upload(np.concatenate([run.depths for run in runs]), device)
        self._store = store
        self._blocks = _blocks(runs, "gpu" if is_gpu(device) else "cpu")
        self._query_counts = [block.num_queries for block in self._blocks]
        self._key_counts = [block.num_keys for block in self._blocks]
        self._keys: Tensor | None = None
        self._masks: dict[Reach, list[Tensor]] = {}
        # Short runs after a long prefix have few tokens, but their keys are no more than that prefix's.
        tokens = max(len(self.positions), *(len(run.path) for run in runs))
        if sum(self._key_counts) <= _KEPT_KEYS_PER_TOKEN * tokens + _KEPT_KEYS:
            self._keys = upload(np.concatenate([block.keys() for block in self._blocks]), device)

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._store is not None:
            key, value = self._store(layer, key, value)
        queries = query.split(self._query_counts)
        if self._keys is None:
            attend = checkpointed(_gather_and_attend)
            pairs = zip(self._blocks, queries, strict=True)
            return torch.cat([attend(block, part, key, value, options) for block, part in pairs])
        if options.reach not in self._masks:
            self._masks[options.reach] = [block.mask(options.reach, query) for block in self._blocks]
        keys, values = (tensor.index_select(0, self._keys).split(self._key_counts) for tensor in (key, value))
        parts = zip(queries, keys, values, self._masks[options.reach], strict=True)
        return torch.cat([_attend_block(*part, options) for part in parts])


def _gather_and_attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    keys = upload(block.keys(), key.device)
    key, value = key.index_select(0, keys), value.index_select(0, keys)
    return _attend_block(query, key, value, block.mask(options.reach, query), options)


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    # With key heads as the batch and the query heads that share one as heads, every SDPA kernel takes grouped queries
    # together with a mask, and no key is copied for each head.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (tensor.transpose(0, 1)[:, None] for tensor in (key, value))
    kv_heads, group = query.shape[:2]
    if options.is_plain_softmax:
        key, value = (tensor.expand(-1, group, -1, -1) for tensor in (key, value))
        result = scaled_dot_product_attention(query, key, value, mask, scale=options.scale)
    else:
        # The scores would grow with the square of the tree, so they are made again in the backward pass.
        attend = checkpointed(attend_by_scores)
        sinks = None if options.sinks is None else options.sinks.view(kv_heads, group, 1, 1)
        rows = max(1, _MAX_SCORES // (kv_heads * group * mask.shape[1]))
        parts = zip(query.split(rows, 2), mask.split(rows), strict=True)
        results = [attend(part, key, value, seen, options.scale, options.softcap, sinks) for part, seen in parts]
        result = torch.cat(results, 2)
    return result.permute(2, 0, 1, 3).flatten(1, 2)


def attend_by_scores(
    query: Tensor,  # [..., queries, width]
    key: Tensor,  # [..., keys, width]
    value: Tensor,  # [..., keys, value_width]
    mask: Tensor,  # [..., queries, keys], additive
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,  # [..., queries, 1]
) -> Tensor:
    """Attention with its scores written out, in float32. Torch's fused operators take neither a cap nor sinks."""
    scale = scale or query.shape[-1] ** -0.5
    if softcap:
        scores = ((query.float() * (scale / softcap)) @ key.float().mT).tanh_()
        scores = torch.add(mask, scores, alpha=softcap)
    else:
        scores = ((query.float() * scale) @ key.float().mT).add_(mask)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[-2]].to(value.dtype) @ value


def sink_gradient(
    sinks: Tensor,  # [heads]
    logsumexp: Tensor,  # [tokens, heads], of the scores and the sink together
    result: Tensor,  # [tokens, heads, width]
    gradient: Tensor,  # of the result
) -> Tensor:
    """A sink only shrinks the result. Given this `logsumexp` and `result`, a fused backward pass does all the rest."""
    shares = (sinks.float() - logsumexp).exp()
    return -(shares * (result.float() * gradient).sum(-1)).sum(0)


def _attend(
    layer: Any,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_attention: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`model/survey.py` has given the layer its reach, and has seen that it passes nothing else of weight."""
    options = AttentionOptions(scaling, layer.tree_reach, softcap, s_aux)
    # Not `tensor[0]`, whose backward pass copies.
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return tree_attention(layer, query, key, value, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
