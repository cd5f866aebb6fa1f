"""Runs mixers over a prefix tree.

The tree is cut into pieces at its forks, and each piece starts from the state that its parent ends in. Pieces of one
level and one length make one call. A piece whose final state nobody needs can be padded, so all those share a few
calls at the end. A stretch that is too short to be worth a call is computed again with each of its branches.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ramet.model.attention import Indices, Segment
from ramet.model.devices import is_gpu, upload
from ramet.model.recurrent.mixers import Mixer, State

SHORTEST_PIECE = 16
_LONGEST_PIECE = {"cpu": 512, "gpu": 4096}
"""Without fast kernels, the time of a backward pass grows with the square of a call's length."""
_MAX_PADDING = 1.5


Read: TypeAlias = Callable[[Mixer], State]
"""Gives the states that a pass starts from."""
Write: TypeAlias = Callable[[Mixer, State], None]


class Kept(NamedTuple):
    """The states after these rows outlast the pass."""

    rows: Sequence[int]
    write: Write


@dataclass(frozen=True, slots=True)
class _Piece:
    rows: Indices
    start: int
    """The row whose state it starts from, or as in `parents`."""
    level: float
    """Infinite if its final state is not needed."""


@dataclass(frozen=True, slots=True)
class _Call:
    starts: list[int]
    ends: list[int]
    """Empty if its pieces are padded."""
    rows: Indices  # [pieces, length]


def parents_in(runs: Sequence[Segment]) -> Indices:
    """The `parents` of a tree whose nodes are in depth-first order. Its roots may all continue one prefix."""
    first = runs[0].path[-runs[0].length]
    nodes = np.concatenate([np.r_[-1, run.path[-run.length - 1 :]][-run.length - 1 : -1] for run in runs])
    return np.asarray(np.maximum(nodes - first, -1))


class TreeMixing:
    """`parents` has each row's parent, which is an earlier row, or `~n` for the nth state that `read` gives.

    Without `read`, the roots start from nothing.
    """

    def __init__(
        self,
        parents: Indices,
        device: torch.device,
        read: Read | None = None,
        kept: Kept | None = None,
        shortest_piece: float = SHORTEST_PIECE,
    ) -> None:
        self._read = read
        self._kept = kept
        longest_piece = _LONGEST_PIECE["gpu" if is_gpu(device) else "cpu"] if shortest_piece < math.inf else math.inf
        pieces = list(_pieces(parents, kept.rows if kept else (), shortest_piece, longest_piece))
        self._calls = [*_exact_calls(pieces), *_padded_calls(pieces)]
        rows = np.concatenate([call.rows.ravel() for call in self._calls])
        # Padding repeats a piece's last row, so a row's first place holds its true output.
        self._rows, self._places = upload(rows, device), upload(np.unique(rows, return_index=True)[1], device)

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        given = self._read(mixer) if self._read else {}
        states = {~number: state for number, state in enumerate(_unbound(given))}
        inputs = hidden.index_select(0, self._rows).split([call.rows.size for call in self._calls])
        outputs = []
        for call, part in zip(self._calls, inputs, strict=True):
            initial = _stacked([states.get(start, {}) for start in call.starts])
            output, final = mixer(part.unflatten(0, call.rows.shape), initial)
            outputs.append(output.flatten(0, 1))
            if call.ends:
                states.update(zip(call.ends, _unbound(final), strict=True))
        if self._kept:
            self._kept.write(mixer, _stacked([states[row] for row in self._kept.rows]))
        return torch.cat(outputs).index_select(0, self._places)


class StepMixing:
    """One token for each of the states that `read` gives."""

    def __init__(self, read: Read, write: Write) -> None:
        self._read = read
        self._write = write

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        output, state = mixer(hidden[:, None], self._read(mixer))
        self._write(mixer, state)
        return output[:, 0]


def _pieces(parents: Indices, kept: Sequence[int], shortest: float, longest: float) -> Iterator[_Piece]:
    count = len(parents)
    children = np.bincount(parents[parents >= 0], minlength=count)
    is_kept = np.isin(np.arange(count), kept)
    goes_on = (parents[1:] == np.arange(count - 1)) & (children[:-1] == 1) & ~is_kept[:-1]
    # For a stretch's last row: the state that its children start from, its level, and the rows since.
    after: dict[int, tuple[int, int, Indices]] = {}
    for first, end in pairwise([0, *(1 + np.flatnonzero(~goes_on)).tolist(), count]):
        parent, last = int(parents[first]), end - 1
        start, level, rows = after.get(parent, (parent, 0, parents[:0]))
        *parts, rows = np.array_split(np.r_[rows, first:end], max(1, math.ceil((len(rows) + end - first) / longest)))
        if is_kept[last] or (children[last] and len(rows) >= shortest):
            parts, rows = [*parts, rows], rows[:0]
        for part in parts:
            yield _Piece(part, start, level)
            start, level = int(part[-1]), level + 1
        if children[last]:
            after[last] = start, level, rows
        elif len(rows):
            yield _Piece(rows, start, math.inf)


def _exact_calls(pieces: Iterable[_Piece]) -> Iterator[_Call]:
    alike = defaultdict(list)
    for piece in pieces:
        if piece.level < math.inf:
            alike[piece.level, len(piece.rows)].append(piece)
    for _, members in sorted(alike.items()):
        rows = np.stack([piece.rows for piece in members])
        yield _Call([piece.start for piece in members], rows[:, -1].tolist(), rows)


def _padded_calls(pieces: Iterable[_Piece]) -> Iterator[_Call]:
    """Each has at least two tokens, which keeps it from the decoding kernels."""
    groups: list[list[_Piece]] = []
    for piece in sorted((each for each in pieces if each.level == math.inf), key=lambda each: -len(each.rows)):
        if not groups or len(groups[-1][0].rows) > _MAX_PADDING * max(len(piece.rows), SHORTEST_PIECE):
            groups.append([])
        groups[-1].append(piece)
    for members in groups:
        length = max(2, len(members[0].rows))
        rows = np.stack([np.pad(piece.rows, (0, length - len(piece.rows)), "edge") for piece in members])
        yield _Call([piece.start for piece in members], [], rows)


def _unbound(state: State) -> list[State]:
    """Each sequence's own, without the first axis."""
    by_sequence = zip(*(tensor.unbind() for tensor in state.values()), strict=True)
    return [dict(zip(state, tensors, strict=True)) for tensors in by_sequence]


def _stacked(states: Sequence[State]) -> State:
    """Beside others, a sequence that has no state yet gets zeros."""
    example = next(filter(None, states), {})
    return {
        name: torch.stack([state[name] if state else torch.zeros_like(tensor) for state in states])
        for name, tensor in example.items()
    }
