"""The memory of the KV cache, and of the states of recurrent layers."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from ramet.engines.local.states import EMPTY
from ramet.model.attention import KeyValues, Store
from ramet.model.devices import is_out_of_memory, return_cached_memory, upload
from ramet.model.network import AttentionShape
from ramet.model.recurrent.mixers import Mixer, State


class CacheTooLarge(MemoryError):
    def __init__(self, slots: int) -> None:
        super().__init__(f"there is no memory for a KV cache of {slots} tokens")
        self.slots = slots


class Layout(NamedTuple):
    """Of one slot of a pool."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _GrowingPools:
    """They grow with the slots in use, and take no memory once freed.

    `addresses` stays where it is and always says where they are, which is all that a CUDA graph knows of them.
    """

    def __init__(self, layouts: Sequence[Layout], device: torch.device) -> None:
        self.addresses = torch.zeros(len(layouts), dtype=torch.long, device=device)
        self.size = 0
        """The number of slots. After `free` they come back at this size, which saves growing again."""
        self._device = device
        self._layouts = layouts
        self._pools: list[Tensor] = []

    def reserve(self, slots: int, capacity: int) -> None:
        if len(self._pools) == len(self._layouts) and slots <= self.size:
            return
        self.size = min(capacity, self.size if slots <= self.size else 2 * slots)
        return_cached_memory(self._device)
        self._grow()
        self.addresses.view(-1).copy_(upload([pool.data_ptr() for pool in self._pools], self._device))

    def free(self) -> None:
        self._pools = []
        return_cached_memory(self._device)

    def _grow(self) -> None:
        """One pool at a time, so that only that one exists twice."""
        for index, (shape, dtype) in enumerate(self._layouts):
            grown = torch.empty(self.size, *shape, dtype=dtype, device=self._device)
            if index == len(self._pools):
                self._pools.append(grown)
            else:
                grown[: len(self._pools[index])] = self._pools[index]
                self._pools[index] = grown


class Pools(_GrowingPools):
    """A pool of keys and one of values for each layer, each [slots, kv_heads, width]."""

    def __init__(self, shapes: Sequence[AttentionShape], device: torch.device) -> None:
        layouts = [
            Layout((each.kv_heads, width), each.dtype) for each in shapes for width in (each.width, each.value_width)
        ]
        super().__init__(layouts, device)
        self.addresses = self.addresses.view(len(shapes), 2)

    def reserve(self, slots: int, capacity: int) -> None:
        try:
            super().reserve(slots, capacity)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise CacheTooLarge(self.size) from error
            raise

    def store_at(self, slots: Tensor) -> Store:
        """The store of one pass, whose rows go to these slots."""
        places = count(step=2)

        def store(_: object, key: Tensor, value: Tensor) -> KeyValues:
            place = next(places)
            return self._pools[place].index_copy_(0, slots, key), self._pools[place + 1].index_copy_(0, slots, value)

        return store


class StatePools(_GrowingPools):
    """A pool for each tensor of each mixer's state. `examples` have the states of one sequence."""

    def __init__(self, examples: Mapping[Mixer, State], device: torch.device) -> None:
        tensors = [tensor for state in examples.values() for tensor in state.values()]
        super().__init__([Layout(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors], device)
        numbers = count()
        self._numbers = {mixer: {name: next(numbers) for name in state} for mixer, state in examples.items()}

    def read(self, places: Tensor, mixer: Mixer) -> State:
        return {name: self._pools[number].index_select(0, places) for name, number in self._numbers[mixer].items()}

    def write(self, places: Tensor, mixer: Mixer, state: State) -> None:
        for name, number in self._numbers[mixer].items():
            self._pools[number].index_copy_(0, places, state[name].to(self._layouts[number].dtype))

    def read_by_address(self, places: Tensor, mixer: Mixer) -> State:
        """As `read`, in a way that a CUDA graph can capture."""
        from ramet.model.kernels import states

        found = {}
        for name, number in self._numbers[mixer].items():
            shape, dtype = self._layouts[number]
            rows = torch.empty(len(places), *shape, dtype=dtype, device=self._device)
            found[name] = states.read(rows, self.addresses[number], places)
        return found

    def write_by_address(self, places: Tensor, mixer: Mixer, state: State) -> None:
        from ramet.model.kernels import states

        for name, number in self._numbers[mixer].items():
            states.write(state[name].to(self._layouts[number].dtype), self.addresses[number], places)

    def _grow(self) -> None:
        super()._grow()
        for pool in self._pools:
            pool[EMPTY] = 0
