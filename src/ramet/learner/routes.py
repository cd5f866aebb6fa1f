"""The sampler's routes on the prefix tree, where a node that several rollouts share can have only one routing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ramet.ids import Ids
from ramet.records import Metrics, RouteSpan, Sample, Turn


def routes_between(turn: Turn, start: int, end: int) -> NDArray[Any]:  # [tokens, layers, k]
    """Those of the turn's tokens at these positions, which count from the start of its prompt."""
    parts = []
    for span in reversed(turn.routes):
        if span.start < end:
            parts.append(span.experts[max(0, start - span.start) : end - span.start])
            end = span.start
        if end <= start:
            break
    return parts[0] if len(parts) == 1 else np.concatenate(parts[::-1])


def unify_routes(samples: Sequence[Sample]) -> tuple[list[Sample], Metrics]:
    """Give each shared node the routing of the rollout that began with the newest weights, or of the first such.

    It is done for a whole step, so that no result depends on which samples meet in a micro-batch or on a rank.
    """
    routed = [index for index, sample in enumerate(samples) if any(turn.routes for turn in sample.turns)]
    if not routed:
        return list(samples), {}
    tree, unified = _RouteTree(), list(samples)
    for index in sorted(routed, key=lambda index: -samples[index].turns[0].versions[0]):
        unified[index] = replace(samples[index], turns=tree.add(samples[index].turns))
    conflicts = [branch.conflicts for branch in tree.branches.values()]
    return unified, {
        "num_replayed_tokens": sum(map(len, conflicts)),
        "num_route_conflicts": sum(int(each.sum()) for each in conflicts),
    }


@dataclass(frozen=True, slots=True, eq=False)
class _Branch:
    """The nodes that one turn has added to the tree."""

    token_ids: Ids
    span: RouteSpan
    conflicts: NDArray[np.bool_]

    def follow(self, turn: Turn, token_ids: Ids, position: int) -> int:
        """The position at which the turn's tokens leave this branch. Notes the nodes that it has routed otherwise."""
        offset = position - self.span.start
        length = self.token_ids[offset:].common_length(token_ids[position:])
        if length:
            shared = slice(offset, offset + length)
            routes = routes_between(turn, position, position + length)
            self.conflicts[shared] |= _differ(self.span.experts[shared], routes)
        return position + length


class _RouteTree:
    def __init__(self) -> None:
        self.branches: dict[tuple[_Branch | None, int, int], _Branch] = {}
        """By their parent, their first position and their first token."""

    def add(self, turns: Sequence[Turn]) -> tuple[Turn, ...]:
        """A rollout's turns with the tree's routes, which are their own where they are the first to come."""
        unified = []
        path: list[_Branch] = []
        previous = Ids()
        for turn in turns:
            token_ids = turn.prompt_ids + turn.token_ids[:-1]
            position = previous.common_length(token_ids)
            path = [branch for branch in path if branch.span.start < position]
            self._extend(path, turn, token_ids, position)
            unified.append(replace(turn, routes=tuple(branch.span for branch in path)))
            previous = token_ids
        return tuple(unified)

    def _extend(self, path: list[_Branch], turn: Turn, token_ids: Ids, position: int) -> None:
        """`path` leads through the first `position` tokens, and then through all."""
        if path:
            position = path[-1].follow(turn, token_ids, position)
        while position < len(token_ids):
            key = path[-1] if path else None, position, token_ids[position]
            if key in self.branches:
                position = self.branches[key].follow(turn, token_ids, position)
            else:
                span = RouteSpan(position, routes_between(turn, position, len(token_ids)))
                self.branches[key] = _Branch(token_ids[position:], span, np.zeros(len(span.experts), np.bool_))
                position = len(token_ids)
            path.append(self.branches[key])


def _differ(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:  # [tokens]
    """Whether any layer has other experts. Their order does not count."""
    differs: NDArray[np.bool_] = (first != second).any((1, 2))
    differs[differs] = (np.sort(first[differs]) != np.sort(second[differs])).any((1, 2))
    return differs
