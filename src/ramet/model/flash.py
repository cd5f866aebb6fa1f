"""Attention over a prefix tree without masks, by the FlashAttention operators that torch ships.

A run is a sequence of variable length as FlashAttention knows it: its new nodes are the queries, its path is the keys,
and causality is aligned at the end of both. So one call serves all runs of a layer, sliding windows included. The keys
of the paths are gathered for the call, and gathered again for the backward pass, so memory stays linear in the tree.

For chunked attention, runs are cut where a chunk ends. Sinks scale the result by its log-sum-exp. The operators cannot
cap scores, so a layer that does is left to masked blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ramet.model.attention import Attention, AttentionOptions, Reach, Segment, Store, TreeAttention, sink_gradient
from ramet.model.devices import upload

MAX_GATHERED_KEYS = 1 << 16
"""In one call, unless a single path is longer."""
_SHORT_RUN = 1 / 64
"""As a share of its path. Gathering the path then takes longer than attending to it."""


def flash_attention(runs: Sequence[Segment], device: torch.device, store: Store | None = None) -> Attention:
    """Many short runs on long paths are left to masked blocks, in which they share their keys."""
    runs = _merged(runs)
    is_short = np.array([run.length < _SHORT_RUN * len(run.path) for run in runs])
    short_keys = sum(len(run.path) for run, short in zip(runs, is_short, strict=True) if short)
    if short_keys <= 4 * MAX_GATHERED_KEYS:
        return FlashAttention(runs, device, store)
    if is_short.all():
        return TreeAttention(runs, device, store)
    return _MixedAttention(runs, is_short, device, store)


def _merged(runs: Sequence[Segment]) -> list[Segment]:
    """A run that continues the one before it joins it, as the turns of a rollout do. Their path is gathered once."""
    merged = [runs[0]]
    for run in runs[1:]:
        last, start = merged[-1], len(run.path) - run.length
        if start == len(last.path) and run.path[start - 1] == last.path[-1]:
            merged[-1] = Segment(run.path, last.length + run.length)
        else:
            merged.append(run)
    return merged


@dataclass(frozen=True, slots=True)
class _Call:
    queries: slice
    keys: Tensor  # [gathered keys]
    query_starts: Tensor  # [runs + 1]
    key_starts: Tensor  # [runs + 1]
    longest_run: int
    longest_path: int

    @property
    def layout(self) -> tuple[Tensor, Tensor, int, int]:
        # If told of single queries, the operator folds heads into them and returns its statistics in another shape.
        return self.query_starts, self.key_starts, max(2, self.longest_run), max(2, self.longest_path)


class FlashAttention:
    """As `TreeAttention`."""

    def __init__(self, runs: Sequence[Segment], device: torch.device, store: Store | None = None) -> None:
        self.positions = upload(np.concatenate([run.depths for run in runs]), device)
        self._runs = runs
        self._store = store
        self._calls: dict[Reach, list[_Call]] = {}

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._store is not None:
            key, value = self._store(layer, key, value)
        if options.softcap:
            return self._blocks(layer, query, key, value, options)
        reach = options.reach
        if reach not in self._calls:
            self._calls[reach] = list(_calls(list(_within(self._runs, reach)), query.device))
        left = reach.window - 1 if reach.window else -1
        arguments = {"scale": options.scale, "window_size_left": left, "window_size_right": 0}
        result: Tensor = _Flash.apply(query.contiguous(), key, value, options.sinks, self._calls[reach], arguments)  # type: ignore[no-untyped-call]
        return result

    @cached_property
    def _blocks(self) -> TreeAttention:
        return TreeAttention(self._runs, self.positions.device)


def _within(runs: Sequence[Segment], reach: Reach) -> Iterator[Segment]:
    """The runs, in pieces that lie in one chunk each, and without the keys that a piece cannot reach."""
    for run in runs:
        depths = run.depths
        oldest = reach.oldest(depths)
        cuts: list[int] = (1 + np.flatnonzero(np.diff(oldest))).tolist() if reach.chunk else []
        for start, stop in pairwise([0, *cuts, run.length]):
            yield Segment(run.path[oldest[start] : depths[stop - 1] + 1], stop - start)


def _calls(runs: Sequence[Segment], device: torch.device) -> Iterator[_Call]:
    first_query = 0
    for part in _within_key_limit(runs):
        run_lengths = [run.length for run in part]
        path_lengths = [len(run.path) for run in part]
        query_starts, key_starts = upload(np.cumsum([[0, *run_lengths], [0, *path_lengths]], 1), device, torch.int32)
        keys = upload(np.concatenate([run.path for run in part]), device)
        queries = slice(first_query, first_query + sum(run_lengths))
        yield _Call(queries, keys, query_starts, key_starts, max(run_lengths), max(path_lengths))
        first_query = queries.stop


def _within_key_limit(runs: Sequence[Segment]) -> Iterator[list[Segment]]:
    part: list[Segment] = []
    keys = 0
    for run in runs:
        if part and keys + len(run.path) > MAX_GATHERED_KEYS:
            yield part
            part, keys = [], 0
        part.append(run)
        keys += len(run.path)
    yield part


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        calls: list[_Call],
        options: dict[str, Any],
    ) -> Tensor:
        outputs, statistics = [], []
        for call in calls:
            inputs = query[call.queries], key.index_select(0, call.keys), value.index_select(0, call.keys)
            output, logsumexp, seed, offset, _ = torch.ops.aten._flash_attention_forward(
                *inputs, *call.layout, dropout_p=0.0, is_causal=True, return_debug_mask=False, **options
            )
            if sinks is not None:
                with_sinks = torch.logaddexp(logsumexp, sinks.float()[:, None])  # [heads, queries]
                output *= (logsumexp - with_sinks).exp().T[..., None]
                logsumexp = with_sinks
            outputs.append(output)
            statistics.append(logsumexp)
        result = _joined(outputs)
        ctx.save_for_backward(query, key, value, sinks, result, *statistics)
        ctx.calls, ctx.options = calls, options | {"rng_state": seed, "unused": offset}
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, result, *statistics = ctx.saved_tensors
        gradient = gradient.contiguous()
        # A prompt's key is on many paths, and their gradients add up in float32.
        key_gradient = torch.zeros_like(key, dtype=torch.float32)
        value_gradient = torch.zeros_like(value, dtype=torch.float32)
        query_gradients = []
        for call, logsumexp in zip(ctx.calls, statistics, strict=True):
            rows = call.queries
            inputs = query[rows], key.index_select(0, call.keys), value.index_select(0, call.keys)
            of_queries, of_keys, of_values = torch.ops.aten._flash_attention_backward(
                gradient[rows], *inputs, result[rows], logsumexp, *call.layout, 0.0, is_causal=True, **ctx.options
            )
            query_gradients.append(of_queries)
            key_gradient.index_add_(0, call.keys, of_keys.float())
            value_gradient.index_add_(0, call.keys, of_values.float())
        of_sinks = None if sinks is None else sink_gradient(sinks, torch.cat(statistics, 1).T, result, gradient)
        return (
            _joined(query_gradients),
            key_gradient.to(key.dtype),
            value_gradient.to(value.dtype),
            of_sinks,
            None,
            None,
        )


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _MixedAttention:
    """Masked blocks for the short runs, and FlashAttention for the others."""

    def __init__(
        self, runs: Sequence[Segment], is_short: np.ndarray, device: torch.device, store: Store | None
    ) -> None:
        self.positions = upload(np.concatenate([run.depths for run in runs]), device)
        self._store = store
        self._flash = FlashAttention(list(compress(runs, ~is_short)), device)
        self._masked = TreeAttention(list(compress(runs, is_short)), device)
        order = np.argsort(is_short.repeat([run.length for run in runs]), kind="stable")
        self._order, self._inverse = upload([order, np.argsort(order)], device)

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._store is not None:
            key, value = self._store(layer, key, value)
        long, short = query.index_select(0, self._order).tensor_split([len(self._flash.positions)])
        parts = (
            self._flash(layer, long, key, value, options),
            self._masked(layer, short, key, value, options),
        )
        return torch.cat(parts).index_select(0, self._inverse)
