"""A prefix that several micro-batches continue, and that goes through the model once for all of them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from ramet.model.attention import KeyValues, Segment, Store
from ramet.model.network import Network


class Prefix:
    """Its keys and values are cut off from their graph, and gather the gradients of the passes that read them.

    `before` is a shorter prefix that this one continues, and which must be finished after it.
    """

    def __init__(self, network: Network, token_ids: Sequence[int], before: "Prefix | None") -> None:
        self.length = len(token_ids)
        self._held: defaultdict[object, list[KeyValues]] = defaultdict(list)
        self._cuts: list[tuple[Tensor, Tensor]] = []
        start, earlier, is_first_pass = before.length if before else 0, before.store() if before else None, True

        def hold(layer: object, key: Tensor, value: Tensor) -> KeyValues:
            key, value = earlier(layer, key, value) if earlier else (key, value)
            if is_first_pass:  # Activation checkpointing comes here again.
                self._held[layer].append((self._cut(key), self._cut(value)))
            return key, value

        attention = network.attention([Segment(np.arange(self.length), self.length - start)], hold)
        try:
            network.on_tree(network.tensor(token_ids[start:]), attention)
        except BaseException:
            self.drop()
            raise
        is_first_pass = False

    def store(self) -> Store:
        """For one pass. A layer may attend more than once, and may be computed again."""
        turns = {layer: cycle(held) for layer, held in self._held.items()}

        def prepend(layer: object, key: Tensor, value: Tensor) -> KeyValues:
            held_key, held_value = next(turns[layer])
            return torch.cat([held_key, key]), torch.cat([held_value, value])

        return prepend

    def finish(self) -> None:
        """Its one backward pass."""
        if reached := {whole: cut.grad for whole, cut in self._cuts if cut.grad is not None}:
            torch.autograd.backward(list(reached), list(reached.values()))
        self.drop()

    def drop(self) -> None:
        """Its graph refers back to it, in a cycle that the garbage collector cannot see."""
        self._held, self._cuts = defaultdict(list), []

    def _cut(self, tensor: Tensor) -> Tensor:
        self._cuts.append((tensor, tensor.detach().requires_grad_(tensor.requires_grad)))
        return self._cuts[-1][1]


class Prefixes:
    """Those of one update. `plan` has each micro-batch's, from the shortest on."""

    def __init__(self, plan: Sequence[Sequence[tuple[int, ...]]] = ()) -> None:
        self._plan = deque(plan)
        self._held: defaultdict[str, list[Prefix]] = defaultdict(list)

    def longest(self, role: str, network: Network) -> Prefix | None:
        """For the present micro-batch. Each `role` has its own."""
        held = self._held[role]
        for token_ids in self._plan[0][len(held) :] if self._plan else ():
            held.append(Prefix(network, token_ids, held[-1] if held else None))
        return held[-1] if held else None

    def advance(self) -> int:
        """To the next micro-batch. Returns how many tokens it takes over."""
        present = self._plan.popleft() if self._plan else ()
        kept = [own for own, next_ in zip(present, self._plan[0] if self._plan else (), strict=False) if own == next_]
        for held in self._held.values():
            while len(held) > len(kept):
                held[-1].finish()
                held.pop()
        return len(kept[-1]) if kept else 0

    def close(self) -> None:
        """Free what a failed pass has left."""
        for held in self._held.values():
            while held:
                held.pop().drop()
