"""A prefix that several micro-batches continue, and that goes through the model once for all of them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from ramet.learner.tree import SharedPrefix
from ramet.model.attention import KeyValues, Segment, Store
from ramet.model.network import Network
from ramet.model.recurrent.mixers import Mixer, State
from ramet.model.recurrent.tree import Kept
from ramet.model.routing import Routes

# What a rank without a prefix runs while the others run theirs.
_FILLER = (0, 1)


class Prefix:
    """Its keys, values and final states are detached from their graph, and gather the gradients of later passes.

    `before` is a shorter prefix that this one continues, and which must be finished after it. `routes` are those of a
    tree that begins with it.
    """

    def __init__(
        self, network: Network, token_ids: Sequence[int], before: "Prefix | None", routes: Routes | None, sharded: bool
    ) -> None:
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
        last_row = self.length - start - 1
        mixing = network.mixing(runs, before.state if before else None, Kept([last_row], hold_state))
        own_routes = None if routes is None else routes[start : self.length]
        try:
            with network.replaying(own_routes):
                hidden = network.on_tree(network.tensor(token_ids[start:]), attention, mixing)
        except BaseException:
            self.drop()
            raise
        is_first_pass = False
        if sharded and hidden.requires_grad:
            self._reach_every_layer(network, hidden)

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

    def _reach_every_layer(self, network: Network, hidden: Tensor) -> None:
        """Give the output a gradient of zero, as FSDP2 gathers a layer's weights only when one reaches its output.

        Every rank's backward pass then has the same collectives, whether or not anything has read its keys.
        """
        nothing = hidden[:0].sum()
        nothing.register_hook(lambda _: network.module.unshard())  # The weights outside the layers.
        self._detach(nothing).grad = torch.zeros_like(nothing)

    def _detach(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        self._leaves.append((tensor, leaf))
        return leaf


class Prefixes:
    """The shared prefixes of one update. `plan` lists each micro-batch's, from the shortest to the longest."""

    def __init__(self, plan: Sequence[Sequence[SharedPrefix]] = (), *, sharded: bool = False) -> None:
        self.taken_over = 0
        """How many tokens the current micro-batch has from the one before it."""
        self._plan = deque(plan)
        self._sharded = sharded
        self._held: defaultdict[str, list[Prefix]] = defaultdict(list)

    @property
    def token_ids(self) -> tuple[int, ...]:
        """Those of the current micro-batch's longest prefix."""
        return max((shared.token_ids for shared in self._current()), key=len, default=())

    def longest(self, role: str, network: Network, routes: Routes | None = None) -> Prefix | None:
        """The longest prefix of the current micro-batch. The policy and the reference, as `role`, have their own."""
        held = self._held[role]
        longest = None
        for level, (token_ids, _) in enumerate(self._current()):
            if level == len(held) and token_ids:
                held.append(Prefix(network, token_ids, longest, routes, self._sharded))
            elif level == len(held):
                held.append(Prefix(network, _FILLER, None, None, self._sharded))
            if token_ids:
                longest = held[level]
        return longest

    def advance(self) -> None:
        """Move to the next micro-batch, and finish the prefixes that it does not list."""
        finished = self._plan.popleft() if self._plan else ()
        kept = [old for old, new in zip(finished, self._current(), strict=False) if old == new]
        self.taken_over = max((len(shared.token_ids) for shared in kept), default=0)
        for held in self._held.values():
            while len(held) > len(kept):
                held[-1].finish()
                held.pop()

    def close(self) -> None:
        """Free what a failed pass has left."""
        for held in self._held.values():
            while held:
                held.pop().drop()

    def _current(self) -> Sequence[SharedPrefix]:
        return self._plan[0] if self._plan else ()
