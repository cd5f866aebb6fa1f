"""One forward pass for a batch of sequences: on the prefix tree, or one by one for a model that cannot share."""

from itertools import count
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ramet.engines.local.decoding import attention_for
from ramet.engines.local.scheduler import Scheduler
from ramet.engines.local.sequence import Sequence
from ramet.model.attention import KeyValues, Run, TreeAttention
from ramet.model.network import Network


class Decoder(Protocol):
    computed_tokens: int

    def advance(self, sequences: list[Sequence]) -> tuple[Tensor, dict[Sequence, int]]:
        """Return the head's input [rows, width], and the row of each sequence that can now draw a token."""

    def release(self, sequence: Sequence) -> None: ...

    def clear(self) -> None:
        """Forget and free all cached state. Sequences in progress are computed again."""


class TreeDecoder:
    """Computes each distinct token once, and keeps the keys and values of at most `capacity` tokens."""

    def __init__(self, network: Network, capacity: int, max_tokens: int) -> None:
        self.computed_tokens = 0
        self._network = network
        self._capacity = capacity
        self._max_tokens = max_tokens
        self.clear()

    def clear(self) -> None:
        self._scheduler = Scheduler(self._capacity, self._max_tokens)
        self._pools: dict[tuple[int, str], Tensor] = {}

    def release(self, sequence: Sequence) -> None:
        self._scheduler.release(sequence)

    def advance(self, sequences: list[Sequence]) -> tuple[Tensor, dict[Sequence, int]]:
        plan = self._scheduler.plan(sequences)
        slots = self._network.tensor(list(plan.rows))
        layers = count()

        def store(_: object, key: Tensor, value: Tensor) -> KeyValues:
            layer = next(layers)
            return self._write((layer, "key"), slots, key), self._write((layer, "value"), slots, value)

        attention = attention_for(plan.runs, self._network.device, store)
        self.computed_tokens += len(plan.token_ids)
        return self._network.on_tree(self._network.tensor(plan.token_ids), attention), plan.ready

    def _write(self, name: tuple[int, str], slots: Tensor, new: Tensor) -> Tensor:  # -> [slots, kv_heads, width]
        pool, needed = self._pools.get(name), self._scheduler.cache.size
        if pool is None or pool.shape[0] < needed:
            grown = new.new_empty(min(2 * needed, self._capacity), *new.shape[1:])
            if pool is not None:
                grown[: len(pool)] = pool
            pool = self._pools[name] = grown
        return pool.index_copy_(0, slots, new)


class PlainDecoder:
    """Gives each sequence the model's own kind of cache. Sequences wait while older ones fill `capacity` tokens."""

    def __init__(self, network: Network, capacity: int) -> None:
        self.computed_tokens = 0
        self._network = network
        self._capacity = capacity
        self._states: dict[Sequence, tuple[int, dict[str, Any]]] = {}

    def clear(self) -> None:
        self._states.clear()

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def advance(self, sequences: list[Sequence]) -> tuple[Tensor, dict[Sequence, int]]:
        fitting = int(np.searchsorted(np.cumsum([len(s.tokens) for s in sequences]), self._capacity, side="right"))
        for sequence in sequences[fitting:]:
            self.release(sequence)
        hidden = torch.stack([self._next(sequence) for sequence in sequences[:fitting]])
        return hidden, {sequence: row for row, sequence in enumerate(sequences[:fitting])}

    def _next(self, sequence: Sequence) -> Tensor:
        seen, cache = self._states.get(sequence, (0, {}))
        token_ids = self._network.tensor(sequence.tokens[seen:])
        hidden, output = self._network.on_sequence(token_ids, use_cache=True, **cache)
        # Models differ in what they call their cache, but take it back under the name that they return it by.
        if cache := {name: value for name, value in output.items() if isinstance(value, Cache)}:
            self._states[sequence] = (len(sequence.tokens), cache)
        self.computed_tokens += len(token_ids)
        return hidden[-1]


@torch.no_grad()
def bytes_per_token(network: Network) -> int:
    """The size of one token's keys and values, or for a model that cannot share, a bound from its config."""
    if not network.shares:
        config = network.module.config.get_text_config()
        return int(2 * config.num_hidden_layers * config.hidden_size * network.module.dtype.itemsize)
    sizes = []

    def measure(_: object, key: Tensor, value: Tensor) -> KeyValues:
        sizes.append(key.nbytes + value.nbytes)
        return key, value

    network.on_tree(network.tensor([0]), TreeAttention([Run(np.arange(1), 1)], network.device, measure))
    return sum(sizes)
