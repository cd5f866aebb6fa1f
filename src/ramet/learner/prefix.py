"""A prefix that several micro-batches continue, and that goes through the model once for all of them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from ramet.model.attention import KeyValues, Segment, Store
from ramet.model.network import Network
from ramet.model.recurrent.mixers import Mixer, State
from ramet.model.recurrent.tree import Kept


class Prefix:
    """Its keys, values and final states are detached from their graph, and gather the gradients of later passes.

    `before` is a shorter prefix that this one continues, and which must be finished after it.
    """

    def __init__(self, network: Network, token_ids: Sequence[int], before: "Prefix | None") -> None:
        self.length = len(token_ids)
        self._held: defaultdict[object, list[KeyValues]] = defaultdict(list)
        self._leaves: list[tuple[Tensor, Tensor]] = []
        self._states: dict[Mixer, State] = {}
        start = before.length if before else 0
        earlier = before.store() if before else None
        is_first_pass = True

        def hold(layer: object, key: Tensor, value: Tensor) -> KeyValues:
            if earlier:
                key, value = earlier(layer, key, value)
            if is_first_pass:  # Activation checkpointing comes here again.
                self._held[layer].append((self._detach(key), self._detach(value)))
            return key, value

        def hold_state(mixer: Mixer, state: State) -> None:
            if is_first_pass:
                self._states[mixer] = {name: self._detach(tensor) for name, tensor in state.items()}

        runs = [Segment(np.arange(self.length), self.length - start)]
        attention = network.attention(runs, hold)
        mixing = network.mixing(runs, before.state if before else None, Kept([self.length - start - 1], hold_state))
        try:
            network.on_tree(network.tensor(token_ids[start:]), attention, mixing)
        except BaseException:
            self.drop()
            raise
        is_first_pass = False

    def store(self) -> Store:
        """Prepends the prefix's keys and values in one pass. A layer may attend several times, or be recomputed."""
        turns = {layer: cycle(held) for layer, held in self._held.items()}

        def prepend(layer: object, key: Tensor, value: Tensor) -> KeyValues:
            held_key, held_value = next(turns[layer])
            return torch.cat([held_key, key]), torch.cat([held_value, value])

        return prepend

    def state(self, mixer: Mixer) -> State:
        return self._states[mixer]

    def finish(self) -> None:
        """Run the prefix's one backward pass."""
        reached = {attached: leaf.grad for attached, leaf in self._leaves if leaf.grad is not None}
        if reached:
            torch.autograd.backward(list(reached), list(reached.values()))
        self.drop()

    def drop(self) -> None:
        """Its graph refers back to it, in a cycle that the garbage collector cannot see."""
        self._held = defaultdict(list)
        self._states = {}
        self._leaves = []

    def _detach(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        self._leaves.append((tensor, leaf))
        return leaf


class Prefixes:
    """The shared prefixes of one update. `plan` lists each micro-batch's, from the shortest to the longest."""

    def __init__(self, plan: Sequence[Sequence[tuple[int, ...]]] = ()) -> None:
        self._plan = deque(plan)
        self._held: defaultdict[str, list[Prefix]] = defaultdict(list)

    def longest(self, role: str, network: Network) -> Prefix | None:
        """The longest prefix of the current micro-batch. The policy and the reference, as `role`, have their own."""
        held = self._held[role]
        for token_ids in self._current()[len(held) :]:
            held.append(Prefix(network, token_ids, held[-1] if held else None))
        return held[-1] if held else None

    def advance(self) -> int:
        """Move to the next micro-batch. Returns how many tokens it takes over from this one."""
        finished = self._plan.popleft() if self._plan else ()
        kept = [old for old, new in zip(finished, self._current(), strict=False) if old == new]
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

    def _current(self) -> Sequence[tuple[int, ...]]:
        return self._plan[0] if self._plan else ()
