"""The states of recurrent layers. A state is known by the KV slot of the token after which it holds.

A sequence holds the state at its end, and moves it along as it decodes. States from which others are likely to start
stay behind until their place is needed: at a fork, before a prompt's last token, and where a sequence has ended.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from ramet.model.attention import Indices

EMPTY = 0
"""The place of the state before the first token, which is all zeros."""


@dataclass(slots=True, eq=False)
class Saved:
    slot: int
    place: int
    users: int = 0
    stays: bool = False


class StateCache:
    """Hands out the places 1 to `capacity`, which must exceed the number of sequences.

    A pass reads all its states before it writes any, so it may be given a place that it also reads.
    """

    def __init__(self, capacity: int) -> None:
        self.size = 1
        """One more than the highest place handed out."""
        self._capacity = capacity
        self._saved: dict[int, Saved] = {}
        self._idle: OrderedDict[Saved, None] = OrderedDict()
        self._free: list[int] = []

    def slots(self) -> Indices:
        return np.fromiter(self._saved, np.int64)

    def read(self, slot: int) -> int:
        saved = self._saved[slot]
        if not saved.users:
            self._idle.move_to_end(saved)
        return saved.place

    def hold(self, slot: int) -> Saved:
        """The caller must write the state to its place."""
        if slot not in self._saved:
            self._saved[slot] = Saved(slot, self._take())
        saved = self._saved[slot]
        self._idle.pop(saved, None)
        saved.users += 1
        return saved

    def release(self, saved: Saved, *, stays: bool) -> None:
        saved.users -= 1
        saved.stays |= stays
        if not saved.users and saved.stays:
            self._idle[saved] = None
        elif not saved.users:
            self._drop(saved)

    def forget(self, slots: Indices) -> None:
        """The slots have been given to other tokens."""
        for slot in np.intersect1d(slots, self.slots()).tolist():
            self._drop(self._saved[slot])

    def _take(self) -> int:
        if not self._free and self.size <= self._capacity:
            self.size += 1
            return self.size - 1
        if not self._free:
            self._drop(next(iter(self._idle)))
        return self._free.pop()

    def _drop(self, saved: Saved) -> None:
        del self._saved[saved.slot]
        self._idle.pop(saved, None)
        self._free.append(saved.place)
