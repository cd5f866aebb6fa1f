"""Token ids, stored compactly."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, overload


class _Branch(NamedTuple):
    """The ids that follow the first `start` ids of the path through the branch at index `parent`."""

    parent: int
    start: int
    ids: "array[int]"


class Ids(Sequence[int]):
    """Token ids at four bytes each, which read, compare and add as a tuple does.

    They are a path in a prefix tree, which `stored_with` lets the prompts of a rollout share. The tree only grows, so a
    path never changes. It is a flat list, so a pickle holds it once and does not recurse.
    """

    __slots__ = ("_branches", "_last", "_length")

    def __init__(self, ids: Iterable[int] = ()) -> None:
        own = _id_array(ids)
        self._branches = [_Branch(-1, 0, own)]
        self._last = 0
        self._length = len(own)

    def stored_with(self, other: "Ids") -> "Ids":
        """The same ids in the other's tree, which gains only those that it lacks."""
        branches = other._branches
        if branches is self._branches:
            return self
        ids = self.toarray()
        last, found = -1, 0
        for index, branch in enumerate(branches):
            if (branch.parent, branch.start) == (last, found) and branch.ids[:1] == ids[found : found + 1]:
                last = index
                found += common_length(branch.ids, ids[found : found + len(branch.ids)])
        if found and found == branches[last].start + len(branches[last].ids):
            branches[last].ids.extend(ids[found:])
        elif found < len(ids):
            branches.append(_Branch(last, found, ids[found:]))
            last = len(branches) - 1
        stored = Ids()
        stored._branches, stored._last, stored._length = branches, last, len(ids)
        return stored

    def common_length(self, other: "Ids") -> int:
        """The length of the longest common prefix."""
        return common_length(self.toarray(), other.toarray())

    def toarray(self, start: int = 0) -> "array[int]":
        """A copy of the ids from `start` on, which NumPy reads without a loop."""
        parts = []
        index, end = self._last, self._length
        while end > start:
            branch = self._branches[index]
            parts.append(branch.ids[max(0, start - branch.start) : end - branch.start])
            index, end = branch.parent, branch.start
        return array("i", b"".join(reversed(parts)))

    def tolist(self) -> list[int]:
        return self.toarray().tolist()

    def count(self, value: int) -> int:
        return self.toarray().count(value)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> "Ids": ...

    def __getitem__(self, index: int | slice) -> "int | Ids":
        if isinstance(index, slice):
            return Ids(self.toarray()[index])
        place = range(self._length)[index]
        branch = self._branches[self._last]
        while place < branch.start:
            branch = self._branches[branch.parent]
        return branch.ids[place - branch.start]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(self.toarray())

    def __add__(self, other: Iterable[int]) -> "Ids":
        return Ids(self.toarray() + _id_array(other))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Ids):
            return len(self) == len(other) and self.toarray() == other.toarray()
        return tuple(self) == other

    def __lt__(self, other: "Ids") -> bool:
        return self.toarray() < other.toarray()

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"Ids({self.tolist()})"


def _id_array(ids: Iterable[int]) -> "array[int]":
    return ids.toarray() if isinstance(ids, Ids) else array("i", ids)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of two texts, tuples or arrays, by bisection, since slices compare far faster than a loop runs."""
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low
