"""A decoding pass on a GPU. All that changes from token to token is in one small tensor."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count

import numpy as np
from torch import Tensor

from ramet.engines.local.graphs import Graphs, bucket_for
from ramet.engines.local.pools import StatePools
from ramet.engines.local.scheduler import Decode
from ramet.model.attention import AttentionOptions, Indices
from ramet.model.kernels import paged
from ramet.model.network import AttentionShape, Network
from ramet.model.recurrent.tree import StepMixing

_SHORTEST_PREFIX = 32
_FIELDS = 15


class PagedDecoding:
    """Runs the stock model on a batch that is padded to its bucket, as a graph once there are any."""

    def __init__(
        self, network: Network, shapes: Sequence[AttentionShape], table: Tensor, addresses: Tensor, states: StatePools
    ) -> None:
        self.graphs: Graphs | None = None
        self._network = network
        self._group = max((shape.heads // shape.kv_heads for shape in shapes), default=1)
        self._states = states
        self._table = table
        self._addresses = addresses

    def capture(self, max_rows: int) -> None:
        self.graphs = Graphs(self._forward, lambda rows: self._network.tensor(_padding(rows)), max_rows)

    def run(self, plan: Decode, tokens: Tensor | None = None) -> Tensor:  # [bucket, width]
        """With `tokens`, the plan has indices of them in place of token ids."""
        inputs = self._network.tensor(describe(plan, bucket_for(len(plan.lengths)), self._group))
        if tokens is not None:
            # Logits that are not numbers may give any token, and the host has yet to notice them.
            inputs[0] = tokens[inputs[0]].clamp(0, self._network.vocabulary - 1)
        return self._forward(inputs) if self.graphs is None else self.graphs.replay(inputs)

    def _forward(self, inputs: Tensor) -> Tensor:
        attention = PagedAttention(inputs, self._table, self._addresses)
        sources, targets = inputs[13:]
        read, write = partial(self._states.read_by_address, sources), partial(self._states.write_by_address, targets)
        return self._network.on_tree(attention.token_ids, attention, StepMixing(read, write))


class PagedAttention:
    """`inputs` are what `describe` gives, and `addresses` those of the pools."""

    def __init__(self, inputs: Tensor, table: Tensor, addresses: Tensor) -> None:
        self.token_ids, self.positions, self._slots, self._table_rows, self._lengths = inputs[:5]
        self._spans = inputs[5:9], inputs[9:13]
        self._table = table
        self._addresses = addresses
        self._layers = count()

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        addresses = self._addresses[next(self._layers)]
        paged.store(key, value, addresses, self._slots)
        paths = self._table, self._table_rows, self._lengths
        return paged.attend(query, key.shape[1], addresses, *paths, *self._spans, options)


def _padding(rows: int) -> Indices:  # [fields, rows]
    """The inputs of a pass that reads and writes nothing."""
    inputs = np.zeros((_FIELDS, rows), dtype=np.int64)
    inputs[2] = inputs[13:] = -1
    return inputs


def describe(plan: Decode, rows: int, group: int) -> Indices:  # [fields, rows]
    """The plan, padded to so many rows. At most `group` query heads share a key head."""
    inputs = _padding(rows)
    used = len(plan.lengths)
    inputs[:5, :used] = plan.token_ids, plan.lengths - 1, plan.slots, plan.table_rows, plan.lengths
    inputs[13:, :used] = plan.states
    own_spans, shared_spans = inputs[5:9, :used], inputs[9:13]
    own_spans[0], own_spans[1], own_spans[3] = np.arange(used), 1, plan.lengths
    prefixes = _shared_prefixes(plan.shared.tolist(), paged.max_shared_rows(group))
    for index, (first, members, length) in enumerate(prefixes):
        shared_spans[:, index] = first, members, 0, length
        own_spans[2, first : first + members] = length
    return inputs


def _shared_prefixes(shared: list[int], max_rows: int) -> Iterator[tuple[int, int, int]]:
    """The first row, the number of rows and the length of each prefix that neighbours read together.

    A row joins those before it if that saves reads, unless it shares far more with the row after it.
    """
    shared = [*shared, 0, 0]
    first, length = 0, 0
    for row in range(1, len(shared) - 1):
        members = row - first
        common = shared[row] if members == 1 else min(length, shared[row])
        saves_reads = common >= _SHORTEST_PREFIX and members * common > (members - 1) * length
        if saves_reads and members < max_rows and shared[row + 1] <= 2 * common:
            length = common
            continue
        if members > 1:
            yield first, members, length
        first, length = row, 0
