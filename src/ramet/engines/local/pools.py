"""The memory of the KV cache, and of the states of recurrent layers."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet.engines.local.states import EMPTY
from ramet.model.attention import Indices, KeyValues, Store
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
    """A pool for each tensor of each mixer's state. `examples` have the states of one sequence.

    A state's place is its row in the pools, until `line_up` moves it.
    """

    def __init__(self, examples: Mapping[Mixer, State], device: torch.device) -> None:
        tensors = [tensor for state in examples.values() for tensor in state.values()]
        super().__init__([Layout(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors], device)
        numbers = count()
        self._numbers = {mixer: {name: next(numbers) for name in state} for mixer, state in examples.items()}
        self._rows = np.arange(0)
        """By place."""

    def free(self) -> None:
        super().free()
        self._rows = np.arange(0)

    def rows_of(self, places: Sequence[int]) -> Tensor:
        return upload(self._rows[list(places)], self._device)

    def read(self, rows: Tensor, mixer: Mixer) -> State:
        return {name: self._pools[number].index_select(0, rows) for name, number in self._numbers[mixer].items()}

    def write(self, rows: Tensor, mixer: Mixer, state: State) -> None:
        for name, number in self._numbers[mixer].items():
            self._pools[number].index_copy_(0, rows, state[name].to(self._layouts[number].dtype))

    def line_up(self, sources: Indices, targets: Indices) -> slice:
        """Copy the states at `sources` to `targets`, and give those the first rows, to be changed where they lie.

        From one decoding pass to the next, nothing moves unless a sequence has come, gone or forked.
        """
        first_rows = EMPTY + 1 + np.arange(len(targets))
        in_the_way = np.setdiff1d(first_rows, self._rows[targets])
        vacated = np.setdiff1d(self._rows[targets], first_rows)
        moves = np.stack([np.r_[self._rows[sources], in_the_way], np.r_[first_rows, vacated]])
        self._rows[np.argsort(self._rows)[in_the_way]] = vacated
        self._rows[targets] = first_rows
        old, new = upload(moves[:, moves[0] != moves[1]], self._device)
        for pool in self._pools if len(old) else ():
            pool.index_copy_(0, new, pool.index_select(0, old))
        return slice(first_rows[0], first_rows[-1] + 1)

    def view(self, rows: slice, mixer: Mixer) -> State:
        return {name: self._pools[number][rows] for name, number in self._numbers[mixer].items()}

    def overwrite(self, rows: slice, mixer: Mixer, state: State) -> None:
        """It costs nothing for a tensor that the mixer has changed in place."""
        for name, view in self.view(rows, mixer).items():
            view.copy_(state[name])

    def read_by_address(self, places: Tensor, mixer: Mixer) -> State:
        """As `read`, in a way that a CUDA graph can capture. Its passes line nothing up."""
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
        self._rows = np.r_[self._rows, len(self._rows) : self.size]
        for pool in self._pools:
            pool[EMPTY] = 0
