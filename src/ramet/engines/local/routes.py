"""The experts that each cached token went through, for router replay.

They are kept on the host by the token's slot, so a sequence gets those of a cached prompt too. A sequence keeps the
first routes that it gets for a token, under which it drew the next, even if that token is computed again.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ramet.engines.local.scheduler import Decode, Prefill
from ramet.engines.local.sequence import Sequence
from ramet.model.attention import Indices
from ramet.model.devices import Download


class _Pass(NamedTuple):
    slots: Indices
    routes: Download
    wanted: Mapping[Sequence, Indices]
    """The slots whose routes each sequence needs before it draws."""


class RouteCache:
    """Every pass writes the routes of its rows to `recorded`."""

    def __init__(self, recorded: Tensor) -> None:  # [rows, layers, k]
        self.recorded = recorded
        self._by_slot = recorded[:0].cpu().numpy()
        self._unread: deque[_Pass] = deque()

    def fetch(self, plan: Prefill | Decode, path_of: Callable[[Sequence], Indices]) -> None:
        """Start to download the routes of the pass that has just run."""
        if isinstance(plan, Prefill):
            slots = np.array(list(plan.rows))
            wanted = {sequence: path_of(sequence)[sequence.num_routed :] for sequence in plan.ready}
        else:
            slots = plan.slots
            wanted = {sequence: slots[row : row + 1] for sequence, row in plan.ready.items()}
        self._unread.append(_Pass(slots, Download(self.recorded[: len(slots)].clone()), wanted))

    def hand_out(self, passes_ahead: int) -> None:
        """Give the sequences their routes, without waiting for the passes that were started ahead."""
        while len(self._unread) > passes_ahead:
            slots, routes, wanted = self._unread.popleft()
            self._reserve(int(slots.max()) + 1)
            self._by_slot[slots] = routes.wait().numpy()
            for sequence, own in wanted.items():
                sequence.add_routes(self._by_slot[own])

    def clear(self) -> None:
        self._unread.clear()

    def _reserve(self, slots: int) -> None:
        if slots > len(self._by_slot):
            self._by_slot = np.pad(self._by_slot, [(0, slots), (0, 0), (0, 0)])
