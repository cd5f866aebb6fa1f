"""Decoding for a model that cannot run on a tree, with the model's own kind of cache.

Sequences of one length that start together, as a prompt's rollouts do, stay one batch. So nothing is padded, and the
model needs no mask that it might not heed.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ramet.engines.local.limits import Limits
from ramet.engines.local.sequence import Sequence
from ramet.model.network import Network
from ramet.model.routing import recording

logger = logging.getLogger(__name__)

Caching: TypeAlias = Literal["batches", "sequences", "nothing"]
"""What the model's cache has proved able to hold."""
_WITHOUT_BATCHES = {
    "sequences": "sequences are sampled one at a time",
    "nothing": "each token is sampled by a pass over its whole sequence",
}


@dataclass(slots=True, eq=False)
class _Batch:
    """The model's cache of the first `seen` tokens of some rows."""

    seen: int = 0
    caches: dict[str, Cache] = field(default_factory=dict)

    def advance(self, network: Network, token_ids: Tensor, *, use_cache: bool = True) -> Tensor:
        """Takes the tokens after those `seen`, and returns the head's input at each row's last."""
        hidden, output = network.on_batch(token_ids, use_cache=use_cache, **self.caches)
        # Models differ in what they call their cache, but take it back under the name that they return it by.
        self.caches = {name: value for name, value in output.items() if use_cache and isinstance(value, Cache)}
        self.seen += token_ids.shape[1] if self.caches else 0
        return hidden[:, -1]

    def keep(self, rows: Tensor) -> None:
        for cache in self.caches.values():
            cache.reorder_cache(rows)  # type: ignore[arg-type]


class PlainDecoder:
    """Sequences wait while older ones fill the limit."""

    def __init__(self, network: Network, limits: Limits, caching: Caching) -> None:
        self.computed_tokens = 0
        self.limits = limits
        self._network = network
        self._caching = caching
        self._places: dict[Sequence, tuple[_Batch, int]] = {}
        self._sizes: dict[_Batch, int] = {}

    def clear(self) -> None:
        self._places = {}
        self._sizes = {}

    def release(self, sequence: Sequence) -> None:
        self._places.pop(sequence, None)

    def advance(self, sequences: list[Sequence]) -> tuple[Tensor, dict[Sequence, int]]:
        tokens = np.cumsum([len(sequence.tokens) for sequence in sequences])
        fitting = max(1, int(np.searchsorted(tokens, self.limits.cache_tokens, side="right")))
        batches = self._batches(sequences[:fitting])
        self._places = {each: (batch, row) for batch, members in batches.items() for row, each in enumerate(members)}
        self._sizes = {batch: len(members) for batch, members in batches.items()}
        parts = []
        for batch, members in batches.items():
            token_ids = self._network.tensor([sequence.tokens[batch.seen :] for sequence in members])
            with self._recording_routes(members, batch.seen):
                parts.append(batch.advance(self._network, token_ids, use_cache=self._caching != "nothing"))
            self.computed_tokens += token_ids.numel()
        return torch.cat(parts), {sequence: row for row, sequence in enumerate(self._places)}

    @contextmanager
    def _recording_routes(self, members: list[Sequence], seen: int) -> Iterator[None]:
        """Give the sequences the routes that they lack, from the pass in the block."""
        routers = self._network.routers
        if routers is None:
            yield
            return
        routes = routers.empty_routes(len(members) * (len(members[0].tokens) - seen), self._network.device)
        with recording(routes):
            yield
        for sequence, own in zip(members, np.split(routes.cpu().numpy(), len(members)), strict=True):
            sequence.add_routes(own[sequence.num_routed - seen :])

    def _batches(self, sequences: list[Sequence]) -> dict[_Batch, list[Sequence]]:
        """The batches that go on, without the rows of those that have left, and new ones for the newcomers."""
        batches: defaultdict[_Batch, list[Sequence]] = defaultdict(list)
        newcomers: defaultdict[int, list[Sequence]] = defaultdict(list)
        for sequence in sequences:
            if sequence in self._places:
                batches[self._places[sequence][0]].append(sequence)
            else:
                newcomers[len(sequence.tokens)].append(sequence)
        for batch, members in batches.items():
            rows = [self._places[sequence][1] for sequence in members]
            if rows != list(range(self._sizes[batch])):
                batch.keep(self._network.tensor(rows))
        for length, members in newcomers.items():
            size = 1 if self._caching == "sequences" else max(1, self.limits.batch_tokens // length)
            batches.update({_Batch(): members[start : start + size] for start in range(0, len(members), size)})
        return batches


@torch.no_grad()
def find_caching(network: Network) -> Caching:
    if _decodes_as_plain(network, rows=2):
        return "batches"
    caching: Caching = "sequences" if _decodes_as_plain(network, rows=1) else "nothing"
    logger.warning("The cache of %s fails a trial, so %s.", type(network.module).__name__, _WITHOUT_BATCHES[caching])
    return caching


def _decodes_as_plain(network: Network, rows: int) -> bool:
    """Whether the last row of a batch does, after another batch has run and the other rows have left."""
    token_ids = network.tensor([network.trial_ids[::-1], network.trial_ids])
    expected = network.on_sequence(token_ids[-1])[0][-1]
    batch = _Batch()
    try:
        batch.advance(network, token_ids[-rows:, :-1])
        _Batch().advance(network, token_ids[:1, :5])
        if rows > 1:
            batch.keep(network.tensor([rows - 1]))
        found = batch.advance(network, token_ids[-1:, batch.seen :])[0]
    except Exception:  # Its cache cannot drop a row.
        return False
    rounding = 1e-2 if expected.dtype == torch.float32 else 0.1
    return bool((found - expected).norm() <= rounding * expected.norm())
