"""The plain attention of a decoding pass, which gathers keys by the slot table. A CPU always uses it.

Neighbouring rows are taken a few at a time as a block, so that the prefix that they share is gathered once. Blocks of
like size are padded to one and make one call, in which the query heads that share a key head count as further queries.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ramet.engines.local.scheduler import Decode
from ramet.model.attention import FETCH_COST, AttentionOptions, Indices, Reach, Store, attend_by_scores
from ramet.model.devices import upload


class GatheredAttention:
    def __init__(self, plan: Decode, table: Tensor, store: Store) -> None:
        self.positions = upload(plan.lengths - 1, table.device)
        self._store = store
        size = _block_size(plan)
        keys = _keys_by_block(plan, size)
        # No block is padded to more than twice its size.
        classes = np.log2(keys.max() / keys).astype(int)
        firsts = [size * np.flatnonzero(classes == each) for each in np.unique(classes)]
        self._calls = [_Call(plan, table, each[:, None] + np.arange(size)) for each in firsts]
        rows = np.concatenate([(each[:, None] + np.arange(size)).ravel() for each in firsts])
        self._in_order = upload(np.argsort(rows)[: len(plan.lengths)], table.device)

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self._store(layer, key, value)
        parts = [call.attend(query, keys, values, options) for call in self._calls]
        return (torch.cat(parts) if parts[1:] else parts[0]).index_select(0, self._in_order)


def _keys_by_block(plan: Decode, size: int) -> Indices:
    firsts = np.arange(0, len(plan.lengths), size)
    return np.asarray(np.add.reduceat(plan.lengths - plan.shared, firsts) + plan.shared[firsts])


def _block_size(plan: Decode) -> int:
    rows = len(plan.lengths)
    sizes = [min(1 << power, rows) for power in range(rows.bit_length() + 1)]
    return min(sizes, key=lambda size: int(_keys_by_block(plan, size).sum()) * (size + FETCH_COST))


class _Call:
    """A block's keys are its first row's path, and then what each further row does not share with the one before."""

    def __init__(self, plan: Decode, table: Tensor, rows: Indices) -> None:  # [blocks, size]
        blocks, size = rows.shape
        # The last block is filled up with copies of the last row, which bring no keys.
        is_copy = rows >= len(plan.lengths)
        rows = np.minimum(rows, len(plan.lengths) - 1)
        lengths = plan.lengths[rows]
        shared = np.where(is_copy, lengths, plan.shared[rows])
        shared[:, 0] = 0
        ends = (lengths - shared).cumsum(1)
        # reach[block, i, j] is the depth up to which row i's path is that of row j, if j is no later.
        reach = np.zeros((blocks, size, size), dtype=np.int64)
        for member in range(size):
            reach[:, member] = np.minimum(reach[:, member - 1], shared[:, member, None])
            reach[:, member, member] = lengths[:, member]

        self._rows, self._lengths, block_ends, table_rows = upload(
            [rows, lengths, ends, plan.table_rows[rows]], table.device
        )
        places = torch.arange(ends.max(), device=table.device).repeat(blocks, 1)
        owners = torch.searchsorted(block_ends, places, right=True).clamp_(max=size - 1)
        self._depths = places + (self._lengths - block_ends).gather(1, owners)  # [blocks, keys]
        reach_by_key = upload(reach, table.device).gather(2, owners[:, None].expand(-1, size, -1))
        self._visible = self._depths[:, None] < reach_by_key
        # Padding lies beyond the last row's end, where nobody sees it.
        depths = torch.where(places < block_ends[:, -1:], self._depths, 0)
        self._slots = table[table_rows.gather(1, owners), depths].flatten()
        self._masks: dict[tuple[Reach, int], Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        blocks, size = self._rows.shape
        heads, kv_heads = query.shape[1], keys.shape[1]
        group = heads // kv_heads
        key, value = (
            pool.index_select(0, self._slots).view(blocks, -1, *pool.shape[1:]).transpose(1, 2)
            for pool in (keys, values)
        )
        query = query.index_select(0, self._rows.view(-1))
        query = query.view(blocks, size, kv_heads, group, -1).transpose(1, 2).flatten(2, 3)
        mask = self._mask(options.reach, group, query)
        if options.is_plain_softmax:
            result = scaled_dot_product_attention(query, key, value, mask, scale=options.scale)
        else:
            sinks = None if options.sinks is None else options.sinks.view(kv_heads, group, 1).repeat(1, size, 1)
            result = attend_by_scores(query, key, value, mask, options.scale, options.softcap, sinks)
        return torch.unflatten(result, 2, (size, group)).transpose(1, 2).reshape(blocks * size, heads, -1)

    def _mask(self, reach: Reach, group: int, like: Tensor) -> Tensor:  # [blocks, 1, size * group, keys]
        if (reach, group) not in self._masks:
            visible = self._visible
            if reach.is_limited:
                visible = visible & (self._depths[:, None] >= reach.oldest(self._lengths[..., None] - 1))
            mask = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
            self._masks[reach, group] = mask.repeat_interleave(group, 1)[:, None]
        return self._masks[reach, group]
