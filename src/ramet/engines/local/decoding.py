"""Attention for a pass in which every sequence has one new token.

Neighbours are taken a few at a time, so that the prefix that they share is read once. All such teams are padded to one
size and make one call, in which the query heads that share a key head count as further queries.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ramet.model.attention import FETCH_COST, Attention, Indices, Run, Store, TreeAttention, common_length


def attention_for(runs: Sequence[Run], device: torch.device, store: Store) -> Attention:
    """Prompts, and paths of very different lengths, are left to the general kind."""
    if any(run.length > 1 for run in runs):
        return TreeAttention(runs, device, store)
    lengths = np.array([len(run.path) for run in runs])
    shared = np.array([0, *(common_length(first.path, second.path) for first, second in pairwise(runs))])

    def keys(size: int) -> Indices:
        starts = np.arange(0, len(runs), size)
        return np.asarray(np.add.reduceat(lengths - shared, starts) + shared[starts])

    sizes = [min(1 << power, len(runs)) for power in range(len(runs).bit_length() + 1)]
    size = min(sizes, key=lambda size: len(counts := keys(size)) * counts.max() * (size + FETCH_COST))
    if keys(size).max() > 2 * keys(size).mean():
        return TreeAttention(runs, device, store)
    return _Teams(runs, size, device, store)


class _Teams:
    def __init__(self, runs: Sequence[Run], size: int, device: torch.device, store: Store) -> None:
        self.positions = torch.tensor([len(run.path) - 1 for run in runs], device=device)
        self._store = store
        self._spare = -len(runs) % size
        paths = [run.path for run in runs] + [runs[-1].path] * self._spare
        teams = [paths[start : start + size] for start in range(0, len(paths), size)]
        slots = [np.unique(np.concatenate(team)) for team in teams]
        width = max(map(len, slots))
        # How far back each key is on each query's path, or -1.
        self._distances = np.full((len(teams), size, width), -1, dtype=np.int32)
        for index, path in enumerate(paths):
            team, member = divmod(index, size)
            self._distances[team, member, np.searchsorted(slots[team], path)] = np.arange(len(path))[::-1]
        padded = np.concatenate([np.resize(each, width) for each in slots])
        self._slots = torch.from_numpy(padded).to(device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def __call__(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        (teams, size, width), (tokens, heads, _), key_heads = self._distances.shape, query.shape, key.shape[1]
        key, value = (
            pool.index_select(0, self._slots).view(teams, width, key_heads, -1).transpose(1, 2)
            for pool in self._store(layer, key, value)
        )
        query = pad(query, (0, 0, 0, 0, 0, self._spare)) if self._spare else query
        group = heads // key_heads
        query = query.view(teams, size, key_heads, group, -1).transpose(1, 2).flatten(2, 3)
        result = scaled_dot_product_attention(query, key, value, self._mask(window, group, query), scale=scale)
        return torch.unflatten(result, 2, (size, group)).transpose(1, 2).reshape(teams * size, heads, -1)[:tokens]

    def _mask(self, window: int | None, group: int, like: Tensor) -> Tensor:  # [teams, 1, size * group, keys]
        if (window, group) not in self._masks:
            hidden = (self._distances < 0) | (self._distances >= (window or np.inf))
            mask = like.new_zeros(hidden.shape).masked_fill_(torch.from_numpy(hidden).to(like.device), -torch.inf)
            self._masks[window, group] = mask.repeat_interleave(group, 1)[:, None]
        return self._masks[window, group]
