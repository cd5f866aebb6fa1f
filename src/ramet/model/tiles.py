"""Attention over a tree whose nodes are in depth-first order, on a CPU.

In that order, the nodes that attend to a key are the ones from the key itself to the end of its subtree. So the keys of
an unbranched stretch and all their queries are two slices, and make one causal call: nothing is gathered, masked or
computed in vain. A query's results from the stretches on its path are merged by their log-sum-exp. Short neighbouring
stretches share a call, and only those need a mask, as do sliding windows and chunks. A sink is where the merging
starts. The kernel cannot cap scores, so a layer that does is left to masked blocks.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ramet.model.attention import AttentionOptions, Reach, Segment, Store, TreeAttention, sink_gradient

_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_attend_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

_CALL_COST = 2048
"""In query-key pairs."""
_MAX_MASKED = 256
_MASKED_SCORE = -1e30
"""Not -inf: a query that sees none of a tile's keys is to get a log-sum-exp that counts for nothing."""


class _Tile(NamedTuple):
    keys: slice
    queries: slice
    is_causal: bool
    mask: Tensor | None


class TiledAttention:
    """As `TreeAttention`. If the runs begin after a prefix, `store` must put its keys before their own."""

    def __init__(self, runs: Sequence[Segment], store: Store | None = None) -> None:
        self.positions = torch.from_numpy(np.concatenate([run.depths for run in runs]))
        self._runs = runs
        self._store = store
        size = int(runs[-1].path[-1]) + 1
        self._first = size - len(self.positions)
        self._depths = torch.cat([torch.arange(self._first), self.positions])
        self._ends = np.empty(size, dtype=np.int64)
        for run in runs:
            self._ends[run.path] = run.path[-1] + 1
        self._tiles: list[_Tile] = []

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._store is not None:
            key, value = self._store(layer, key, value)
        if options.softcap:
            return self._blocks(layer, query, key, value, options)
        if options.reach.oldest(self.positions.max()) > 0:
            tiles = partial(self._within, options.reach, query.dtype)
        else:
            self._tiles = self._tiles or list(self._stretches(query.dtype))
            tiles = partial(iter, self._tiles)
        narrower = key.shape[-1] - value.shape[-1]
        if narrower:  # The kernel needs keys and values of one width.
            value = pad(value, (0, narrower))
        result: Tensor = _Tiled.apply(query, key, value, options.sinks, tiles, options.scale)  # type: ignore[no-untyped-call]
        return result[..., :-narrower] if narrower else result

    @cached_property
    def _blocks(self) -> TreeAttention:
        return TreeAttention(self._runs, self.positions.device)

    def _stretches(self, dtype: torch.dtype) -> Iterator[_Tile]:
        first, ends = self._first, self._ends
        if first:
            yield _Tile(slice(first), slice(None), False, None)
        spans: list[tuple[int, int, int]] = []
        forks = first + 1 + np.flatnonzero(np.diff(ends[first:]))
        for start, stop in pairwise([first, *forks.tolist(), len(ends)]):
            span = start, stop, int(ends[start])
            if spans:
                joined = spans[-1][0], stop, max(spans[-1][2], span[2])
                is_cheaper = _pairs(*joined) <= _pairs(*spans[-1]) + _pairs(*span) + _CALL_COST
                if is_cheaper and joined[2] - joined[0] <= _MAX_MASKED:
                    spans[-1] = joined
                    continue
            spans.append(span)
        for start, stop, end in spans:
            if (ends[start:stop] == end).all():
                yield _Tile(slice(start, stop), slice(start - first, end - first), True, None)
            else:
                yield self._masked(start, stop, end, Reach(), dtype)

    def _within(self, reach: Reach, dtype: torch.dtype) -> Iterator[_Tile]:
        """Made anew for each call, since all the masks together would grow with the square of the tree."""
        oldest = reach.oldest(self._depths)
        for start in range(0, len(self._ends), _MAX_MASKED):
            stop = min(start + _MAX_MASKED, len(self._ends))
            below = oldest[: self._ends[start:stop].max()]
            end = 1 + int((below <= self._depths[start:stop].max()).nonzero().max())
            if end > self._first:
                yield self._masked(start, stop, end, reach, dtype)

    def _masked(self, start: int, stop: int, end: int, reach: Reach, dtype: torch.dtype) -> _Tile:
        begin = max(start, self._first)
        queries, keys = torch.arange(begin, end)[:, None], torch.arange(start, stop)
        seen = (keys <= queries) & (queries < torch.from_numpy(self._ends[start:stop]))
        seen &= self._depths[keys] >= reach.oldest(self._depths[queries])
        mask = torch.zeros(seen.shape, dtype=dtype).masked_fill_(~seen, _MASKED_SCORE)
        return _Tile(slice(start, stop), slice(begin - self._first, end - self._first), False, mask)


def _pairs(start: int, stop: int, end: int) -> int:
    return (stop - start) * (end - start)


def _heads_first(*tensors: Tensor) -> list[Tensor]:  # [tokens, heads, ...] -> [1, heads, tokens, ...]
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: Any, scale: float | None
    ) -> Tensor:
        result = torch.zeros(query.shape)  # [tokens, heads, width]
        logsumexp = torch.full(query.shape[:2], -torch.inf)  # [tokens, heads]
        if sinks is not None:
            logsumexp[:] = sinks
        q, k, v, out, lse = _heads_first(query, key, value, result, logsumexp)
        for keys, queries, is_causal, mask in tiles():
            tensors = q[:, :, queries], k[:, :, keys], v[:, :, keys]
            tile_out, tile_lse = _attend(*tensors, 0.0, is_causal, attn_mask=mask, scale=scale)
            running_lse = lse[:, :, queries]
            torch.logaddexp(running_lse, tile_lse, out=running_lse)
            out[:, :, queries].lerp_(tile_out.float(), tile_lse.sub_(running_lse).exp_()[..., None])
        result = result.to(query.dtype)
        ctx.save_for_backward(query, key, value, result, logsumexp, sinks)
        ctx.tiles, ctx.scale = tiles, scale
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        gradients = [torch.zeros(tensor.shape) for tensor in saved[:3]]
        d_out, q, k, v, out, lse, dq, dk, dv = _heads_first(gradient, *saved, *gradients)
        for keys, queries, is_causal, mask in ctx.tiles():
            tensors = d_out[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys], out[:, :, queries]
            parts = _attend_backward(*tensors, lse[:, :, queries], 0.0, is_causal, attn_mask=mask, scale=ctx.scale)
            for whole, part in zip((dq[:, :, queries], dk[:, :, keys], dv[:, :, keys]), parts, strict=True):
                whole.add_(part)
        result, logsumexp = saved[3:]
        of_sinks = None if sinks is None else sink_gradient(sinks, logsumexp, result, gradient)
        return *gradients, of_sinks, None, None
