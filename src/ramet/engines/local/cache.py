"""The bookkeeping of the KV cache: a trie with one slot for each distinct (parent, token) pair."""

from collections import OrderedDict
from collections.abc import Sequence

ROOT = -1


class PrefixCache:
    """Hands out at most `capacity` slots.

    A slot that no sequence holds stays findable until its place is needed. Holders keep whole paths and give them
    back leaf first, so the slot that has been idle longest never has a child.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []
        self._holders: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def size(self) -> int:
        """One more than the highest slot handed out."""
        return len(self._edges)

    @property
    def available(self) -> int:
        return self.capacity - self.size + len(self._idle)

    def hold(self, parent: int, token: int) -> int | None:
        """Hold the slot of `token` after `parent`, if there is one."""
        slot = self._slots.get((parent, token))
        if slot is not None:
            self._holders[slot] += 1
            self._idle.pop(slot, None)
        return slot

    def add(self, parent: int, token: int) -> int:
        """Hold a new slot for `token` after `parent`. One must be `available`."""
        if self.size < self.capacity:
            slot = self.size
            self._edges.append((parent, token))
            self._holders.append(1)
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slots[self._edges[slot]]
            self._edges[slot] = (parent, token)
            self._holders[slot] = 1
        self._slots[parent, token] = slot
        return slot

    def release(self, path: Sequence[int]) -> None:
        for slot in reversed(path):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._idle[slot] = None
