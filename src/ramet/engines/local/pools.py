"""The memory of the KV cache."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from ramet.model.attention import KeyValues, Store
from ramet.model.devices import is_out_of_memory, return_cached_memory, upload
from ramet.model.network import AttentionShape


class CacheTooLarge(MemoryError):
    def __init__(self, slots: int) -> None:
        super().__init__(f"there is no memory for a KV cache of {slots} tokens")
        self.slots = slots


class Pools:
    """A pool of keys and one of values for each layer, each [slots, kv_heads, width].

    They grow with the slots in use, and take no memory once freed. `addresses` stays where it is and always says where
    they are, which is all that a CUDA graph knows of them.
    """

    def __init__(self, shapes: Sequence[AttentionShape], device: torch.device) -> None:
        self.addresses = torch.zeros(len(shapes), 2, dtype=torch.long, device=device)
        self.size = 0
        """The number of slots. After `free` they come back at this size, which saves growing again."""
        self._device = device
        self._layouts = [
            (each.kv_heads, width, each.dtype) for each in shapes for width in (each.width, each.value_width)
        ]
        self._pools: list[Tensor] = []

    def reserve(self, slots: int, capacity: int) -> None:
        if self._pools and slots <= self.size:
            return
        self.size = min(capacity, self.size if slots <= self.size else 2 * slots)
        return_cached_memory(self._device)
        try:
            self._grow()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise CacheTooLarge(self.size) from error
            raise
        self.addresses.view(-1).copy_(upload([pool.data_ptr() for pool in self._pools], self._device))

    def free(self) -> None:
        self._pools = []
        return_cached_memory(self._device)

    def store_at(self, slots: Tensor) -> Store:
        """The store of one pass, whose rows go to these slots."""
        places = count(step=2)

        def store(_: object, key: Tensor, value: Tensor) -> KeyValues:
            place = next(places)
            return self._pools[place].index_copy_(0, slots, key), self._pools[place + 1].index_copy_(0, slots, value)

        return store

    def _grow(self) -> None:
        """One pool at a time, so that only that one exists twice."""
        for index, (kv_heads, width, dtype) in enumerate(self._layouts):
            grown = torch.empty(self.size, kv_heads, width, dtype=dtype, device=self._device)
            if index == len(self._pools):
                self._pools.append(grown)
            else:
                grown[: len(self._pools[index])] = self._pools[index]
                self._pools[index] = grown
