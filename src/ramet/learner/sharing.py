"""Which of some turns' tokens are distinct. It needs no torch, so whoever has to know a cost can count it."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ramet.ids import common_length
from ramet.records import Sample, Turn


def inputs_of(turn: Turn) -> "array[int]":
    # A turn's last token is a target, but nothing is predicted from it.
    return turn.prompt_ids.toarray() + turn.token_ids.toarray()[:-1]


@dataclass(frozen=True, slots=True)
class _ByInputs:
    """A sort key that holds no inputs, since those of all a rollout's turns grow with the square of their number."""

    turn: Turn

    def __lt__(self, other: "_ByInputs") -> bool:
        return inputs_of(self.turn) < inputs_of(other.turn)


def in_order(turns: Sequence[Turn], share: bool) -> Iterator[tuple[int, "array[int]", int]]:
    """Each turn's index and inputs, and how many of those an earlier turn has too."""
    previous = array("i")
    # In sorted order, no earlier sequence shares more with this one than its neighbour does.
    for index in sorted(range(len(turns)), key=lambda index: _ByInputs(turns[index])):
        tokens = inputs_of(turns[index])
        yield index, tokens, common_length(previous, tokens) if share else 0
        previous = tokens


def count_nodes(turns: Sequence[Turn], *, share: bool = True) -> int:
    """The number of nodes in the turns' tree."""
    return sum(len(tokens) - shared for _, tokens, shared in in_order(turns, share))


def size_of(*samples: Sample, share: bool) -> int:
    return count_nodes([turn for sample in samples for turn in sample.turns], share=share)
