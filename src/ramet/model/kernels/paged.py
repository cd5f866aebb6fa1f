"""Attention for one new token in each sequence, which reads the KV cache in place.

The work comes as spans: some neighbouring rows, and a range of depths at which all of them have the same keys. A
group's prefix is one span, and so is read once; the rest of each row's path is another. Each span is split along its
keys to fill the GPU, and a row's parts are merged by their log-sum-exp, with its sink as one more.

The cache is reached through addresses that are read on the device. A CUDA graph therefore stays valid when the cache
grows, or gives its memory to the learner and comes back somewhere else.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.model.attention import AttentionOptions

_SHARED_QUERIES = 64
"""The query heads that read one key head of a shared span together."""
_PROGRAMS = 4096
_MAX_SPLITS = 32
_SHORTEST_SPLIT = 256
_MERGED_PARTS = 32
_NO_LIMIT = 1 << 30
_LOG2_E = tl.constexpr(math.log2(math.e))


def max_shared_rows(group: int) -> int:
    """The most rows in one span, if `group` query heads share a key head."""
    return max(1, _SHARED_QUERIES // group)


def store(key: Tensor, value: Tensor, addresses: Tensor, slots: Tensor) -> None:
    """Write each row's key and value to its slot of the two pools at `addresses`. A negative slot is padding."""
    if key.shape != value.shape:
        raise ValueError("keys and values differ in width")
    size = key.shape[1] * key.shape[2]
    _store[(len(key),)](key.contiguous(), value.contiguous(), addresses, slots, size, triton.next_power_of_2(size))


def attend(
    query: Tensor,  # [rows, heads, width]
    kv_heads: int,
    addresses: Tensor,  # [2], of the pools of keys and of values
    table: Tensor,  # [sequences, context], the slot at each depth
    table_rows: Tensor,  # [rows]
    lengths: Tensor,  # [rows]
    own_spans: Tensor,  # [4, rows]: the first row, the number of rows, the first depth, and the depth to stop at
    shared_spans: Tensor,  # [4, rows], of which at most the first half has any rows
    options: AttentionOptions,
) -> Tensor:
    rows, heads, width = query.shape
    query = query.contiguous()
    group, block = heads // kv_heads, max(16, triton.next_power_of_2(width))
    own_splits, shared_splits = _splits(rows * kv_heads), _splits(rows // 2 * kv_heads)
    splits = own_splits + shared_splits
    parts = query.new_empty(rows, heads, splits, width, dtype=torch.float32)
    totals = query.new_full((rows, heads, splits), -math.inf, dtype=torch.float32)

    tensors = query, addresses, table, table_rows, lengths, parts, totals
    limits = options.reach.window or _NO_LIMIT, options.reach.chunk or _NO_LIMIT
    scalars = table.stride(0), options.scale or width**-0.5, options.softcap, *limits, splits
    sizes = {"GROUP": group, "KV_HEADS": kv_heads, "WIDTH": width, "BLOCK_WIDTH": block, "SHORTEST": _SHORTEST_SPLIT}
    sizes |= {"num_stages": 3}
    own_blocks = {"BLOCK_QUERIES": max(16, triton.next_power_of_2(group)), "BLOCK_KEYS": 64 if block <= 128 else 32}
    _attend[kv_heads, own_splits, rows](*tensors, *scalars, own_spans, rows, 0, **own_blocks, **sizes)
    _attend[kv_heads, shared_splits, rows // 2](
        *tensors,
        *scalars,
        shared_spans,
        rows,
        own_splits,
        BLOCK_QUERIES=_SHARED_QUERIES,
        BLOCK_KEYS=64 if block <= 64 else 32,  # More would not fit an A100's registers.
        num_warps=4 if block <= 128 else 8,
        **sizes,
    )
    result = torch.empty_like(query)
    block_splits = triton.next_power_of_2(splits)
    block_heads = max(1, _MERGED_PARTS // block_splits)
    _merge[(triton.cdiv(rows * heads, block_heads),)](
        parts, totals, options.sinks, result, rows * heads, splits, heads, width, block, block_splits, block_heads
    )
    return result


def _splits(programs: int) -> int:
    return min(_MAX_SPLITS, max(2, _PROGRAMS // programs))


@triton.jit
def _pool(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _store(
    keys: tl.tensor, values: tl.tensor, addresses: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    columns = tl.arange(0, BLOCK)
    inside = (columns < SIZE) & (slot >= 0)
    tl.store(_pool(addresses, keys) + slot * SIZE + columns, tl.load(keys + row * SIZE + columns, inside), inside)
    tl.store(_pool(addresses + 1, keys) + slot * SIZE + columns, tl.load(values + row * SIZE + columns, inside), inside)


@triton.jit(do_not_specialize=["context", "window", "chunk", "num_splits", "num_rows", "first_split"])
def _attend(
    queries: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    lengths: tl.tensor,
    parts: tl.tensor,  # [rows, heads, splits, width]
    totals: tl.tensor,  # [rows, heads, splits], logarithms to the base 2
    context: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    window: tl.tensor,
    chunk: tl.tensor,
    num_splits: tl.tensor,
    spans: tl.tensor,
    num_rows: tl.tensor,
    first_split: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SHORTEST: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    split = tl.program_id(1)
    span = spans + tl.program_id(2)
    first_row = tl.load(span).to(tl.int32)
    members = tl.load(span + num_rows).to(tl.int32)
    start = tl.load(span + 2 * num_rows).to(tl.int32)
    stop = tl.load(span + 3 * num_rows).to(tl.int32)

    lanes = tl.arange(0, BLOCK_QUERIES)
    rows = first_row + lanes // GROUP
    is_query = lanes < members * GROUP
    depth = tl.load(lengths + rows, is_query, 1).to(tl.int32) - 1
    oldest = tl.where(is_query, tl.maximum(depth + 1 - window, depth - depth % chunk), stop)
    start = tl.maximum(start, tl.min(oldest, 0))
    share = tl.maximum(tl.cdiv(stop - start, tl.num_programs(1) * BLOCK_KEYS) * BLOCK_KEYS, SHORTEST)
    start += split * share
    stop = tl.minimum(stop, start + share)
    if start >= stop:
        return

    heads = (rows * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    query = tl.load(queries + heads[:, None] * WIDTH + columns, is_query[:, None] & (columns < WIDTH), 0.0)
    keys = _pool(addresses, queries) + kv_head * WIDTH
    values = _pool(addresses + 1, queries) + kv_head * WIDTH
    path = table + tl.load(table_rows + first_row) * context
    top, total, mixed = _mix(
        query, keys, values, path, start, stop, oldest, scale, softcap, KV_HEADS, WIDTH, BLOCK_KEYS
    )

    outputs = heads * num_splits + first_split + split
    has_keys = is_query & (total != 0)
    total = tl.where(has_keys, total, 1.0)
    tl.store(totals + outputs, top + tl.log2(total), has_keys)
    tl.store(parts + outputs[:, None] * WIDTH + columns, mixed / total[:, None], has_keys[:, None] & (columns < WIDTH))


@triton.jit
def _mix(
    query: tl.tensor,  # [queries, width]
    keys: tl.tensor,
    values: tl.tensor,
    path: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    oldest: tl.tensor,  # [queries]
    scale: tl.tensor,
    softcap: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax over a range of depths: the highest score, the weights' sum, and the weighted values."""
    columns = tl.arange(0, query.shape[1])[None, :]
    top = tl.full((query.shape[0],), -1e30, tl.float32)
    total = tl.zeros((query.shape[0],), tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    for first in range(start, stop, BLOCK_KEYS):
        depths = first + tl.arange(0, BLOCK_KEYS)
        slots = tl.load(path + depths, depths < stop, 0).to(tl.int64)
        places = slots[:, None] * (KV_HEADS * WIDTH) + columns
        inside = (depths[:, None] < stop) & (columns < WIDTH)
        scores = tl.dot(query, tl.trans(tl.load(keys + places, inside, 0.0)))
        if softcap is None:
            scores *= scale * _LOG2_E
        else:  # tanh(x) is 2 sigmoid(2x) - 1.
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * _LOG2_E)
        scores = tl.where((depths[None, :] < stop) & (depths[None, :] >= oldest[:, None]), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), tl.load(values + places, inside, 0.0), mixed * decay[:, None])
        top = new_top
    return top, total, mixed


@triton.jit(do_not_specialize=["num_heads", "num_splits"])
def _merge(
    parts: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor | None,  # [heads]
    outputs: tl.tensor,
    num_heads: tl.tensor,  # of all rows
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    heads = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    splits = tl.arange(0, BLOCK_SPLITS)[None, :]
    columns = tl.arange(0, BLOCK_WIDTH)
    places = heads * num_splits + splits
    total = tl.load(totals + places, (heads < num_heads) & (splits < num_splits), -float("inf"))
    top = tl.maximum(tl.max(total, 1), -1e30)[:, None]
    weights = tl.exp2(total - top)
    # The largest weight is 1. Only a row of padding has none, and gets zeros.
    divisor = tl.maximum(tl.sum(weights, 1), 1.0)[:, None]
    if sinks is not None:
        divisor += tl.exp2(tl.load(sinks + heads % HEADS).to(tl.float32) * _LOG2_E - top)
    written = (total != -float("inf"))[:, :, None] & (columns[None, None, :] < WIDTH)
    part = tl.load(parts + places[:, :, None] * WIDTH + columns[None, None, :], written, 0.0)
    merged = tl.sum(part * weights[:, :, None], 1) / divisor
    tl.store(outputs + heads * WIDTH + columns[None, :], merged, (heads < num_heads) & (columns[None, :] < WIDTH))
