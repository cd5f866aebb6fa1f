"""Which responses are compared."""

from collections.abc import Sequence
from itertools import combinations
from typing import Literal, TypeAlias

Pairing: TypeAlias = Literal["circular", "all_pairs", "neighbours"]
Pair: TypeAlias = tuple[int, int]


def representatives(pairing: Pairing, answers: Sequence[str]) -> list[int]:
    """For each answer, the one that is judged in its place. Equal answers are judged once, and so get one reward."""
    if pairing == "neighbours":
        return list(range(len(answers)))
    first: dict[str, int] = {}
    return [first.setdefault(answer.strip(), index) for index, answer in enumerate(answers)]


def comparisons(pairing: Pairing, members: Sequence[int], *, both_orders: bool) -> list[tuple[Pair, ...]]:
    """Each comparison as the orders that it is shown in. It counts only if all of them get a verdict."""
    if pairing == "neighbours":
        pairs = list(zip(members[::2], members[1::2], strict=False))
    elif pairing == "all_pairs" or len(members) < 2 or (len(members) == 2 and both_orders):
        pairs = list(combinations(members, 2))
    else:
        pairs = list(zip(members, [*members[1:], members[0]], strict=True))
    return [((i, j), (j, i)) if both_orders else ((i, j),) for i, j in pairs]
