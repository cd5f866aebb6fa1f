"""Decides which tokens the next forward pass computes.

A pass either prefills prompts or decodes one token for each sequence, and prompts go first. Sequences are admitted in
the order of their arrival. When slots run out, the one admitted last gives its slots back and is prefilled again later,
so the first always advances. A plan depends only on the sequences and their order, and planning a decoding pass takes
no longer for long contexts than for short ones.

A model with recurrent layers can start only where their state is saved. The tokens from there on are computed again,
though their keys and values have slots.

Once every sequence has left its siblings, a decoding pass no longer depends on which tokens they drew. It can then be
planned ahead, while those are still on the device.
"""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

import numpy as np

from ramet.engines.local.cache import Node, PrefixCache
from ramet.engines.local.sequence import Sequence
from ramet.engines.local.states import EMPTY, Saved, StateCache
from ramet.model.attention import Indices, Segment, common_length

_HEADROOM = 0.02
"""The share of the cache that a newcomer must leave free, so that it is not preempted at once."""


@dataclass(slots=True)
class Prefill:
    token_ids: list[int] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)
    """The row of each cache slot that the pass computes, in row order."""
    runs: list[Segment] = field(default_factory=list)
    ready: dict[Sequence, int] = field(default_factory=dict)
    """Each sequence that can then draw a token, with the row that predicts it."""
    parents: list[int] = field(default_factory=list)
    """For recurrent layers, each row's parent: a row, or `~n` for the state at the nth of `sources`."""
    sources: list[int] = field(default_factory=list)
    targets: dict[int, int] = field(default_factory=dict)
    """The places to which states are written, each with the row after which its state holds."""

    def add(self, run: Segment, token_ids: list[int]) -> None:
        self.runs.append(run)
        self.token_ids += token_ids
        first = len(self.rows)
        self.rows.update(zip(run.path[-run.length :].tolist(), range(first, first + run.length), strict=True))


@dataclass(frozen=True, slots=True)
class Decode:
    """One row for each distinct new token, with relatives as neighbours.

    Each sequence has a row of the slot table, which lists the slots of its path. The plan says what to add to it.
    """

    token_ids: Indices  # [rows]
    slots: Indices  # [rows]
    table_rows: Indices  # [rows]
    lengths: Indices  # [rows], of each path with its new token
    shared: Indices  # [rows], how much of each path is known to be that of the row before
    ready: dict[Sequence, int]
    new_paths: list[tuple[int, Indices]]
    """The table row and the path so far, of each sequence that starts to decode."""
    new_entries: Indices  # [3, sequences]: the table row, the depth and the slot
    states: Indices  # [2, rows]: the places of each row's recurrent state before and after


@dataclass(slots=True, eq=False)
class _Holder:
    """A sequence whose first `length` tokens have slots."""

    sequence: Sequence
    node: Node
    length: int
    state: Saved | None = None
    # The rest is set once it decodes.
    table_row: int | None = None
    opening: bytes = b""
    """Its tokens at that time, by which it is sorted."""
    shared: int = 0
    """How many of them the holder before it has too."""


class Scheduler:
    """A pass computes at most `max_tokens` tokens. It is given no more sequences than that, or `max_sequences`.

    `max_states` is 0 for a model without recurrent layers.
    """

    def __init__(self, capacity: int, max_tokens: int, max_sequences: int, max_states: int = 0) -> None:
        self.cache = PrefixCache(capacity)
        self.states = StateCache(max_states) if max_states else None
        self._max_tokens = max_tokens
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._holders: dict[Sequence, _Holder] = {}
        self._prefilling: _Holder | None = None
        self._prefilled: list[_Holder] = []
        self._decoding: list[_Holder] = []
        self._free_table_rows = list(reversed(range(max_sequences)))
        self._unsettled: list[Node] = []
        self._is_full = False

    def plan(self, sequences: list[Sequence]) -> Prefill | Decode:
        """`sequences` are all that have not been released, with the newcomers last."""
        self._enqueue(sequences)
        first = next(iter(self._holders or self._waiting))
        if len(first.tokens) > self.cache.capacity:  # The cache always has room for one sequence.
            self.cache.capacity = min(2 * len(first.tokens), first.max_length)
        prefill = self._plan_prefill()
        return prefill if prefill.runs else self._plan_decode()

    def plan_ahead(self, sequences: list[Sequence], stand_ins: Mapping[Sequence, int]) -> Decode | None:
        """The pass after the last one planned, unless that depends on the tokens that the last one draws.

        It has `stand_ins` for those tokens. `settle` must give the real ones before anything else is called.
        """
        self._enqueue(sequences)
        may_admit = self._waiting and not self._is_full
        if may_admit or len(self._decoding) < len(self._holders) or self.cache.available < len(self._holders):
            return None
        going_on = [holder for holder in self._decoding if holder.length + 1 < holder.sequence.max_length]
        if not going_on or not all(holder.node.is_private for holder in going_on):
            return None
        self._unsettled = [holder.node for holder in going_on]
        return self._decode({holder: stand_ins[holder.sequence] for holder in going_on}, new_paths=[])

    def settle(self, tokens: list[int]) -> None:
        """Replace each stand-in by the token at that index."""
        for node in self._unsettled:
            node.tokens[-1] = tokens[node.tokens[-1]]
        self._unsettled = []

    def path_of(self, sequence: Sequence) -> Indices:
        return self._holders[sequence].node.path()

    def release(self, sequence: Sequence) -> None:
        self._is_full = False
        self._waiting.pop(sequence, None)
        holder = self._holders.pop(sequence, None)
        if holder is None:
            return
        self.cache.release(holder.node)
        if self.states and holder.state:
            self.states.release(holder.state, stays=True)
        if holder is self._prefilling:
            self._prefilling = None
        elif holder.table_row is None:
            self._prefilled.remove(holder)
        else:
            self._free_table_rows.append(holder.table_row)
            index = self._decoding.index(holder)
            del self._decoding[index]
            for follower in self._decoding[index : index + 1]:
                follower.shared = min(follower.shared, holder.shared)

    def _enqueue(self, sequences: list[Sequence]) -> None:
        """Of those that arrive together, the ones with most in the cache go first, and their slots are taken last.

        Episodes that go in lockstep and overflow the cache would otherwise each evict the next one's history.
        """
        newcomers = sequences[len(self._holders) + len(self._waiting) :]
        found = {sequence: self.cache.follow(sequence.tokens) for sequence in newcomers}
        in_order = sorted(newcomers, key=lambda sequence: -found[sequence][1])
        for sequence in reversed(in_order):
            self.cache.release(found[sequence][0])
        self._waiting.update(dict.fromkeys(in_order))

    def _plan_prefill(self) -> Prefill:
        plan = Prefill()
        while True:
            if self._prefilling is None and self._waiting and not self._is_full:
                self._admit(next(iter(self._waiting)))
            if self._prefilling is None or not self._advance(self._prefilling, plan):
                return plan
            self._prefilled.append(self._prefilling)
            self._prefilling = None

    def _admit(self, sequence: Sequence) -> None:
        """It holds the slots that exist already, including those that this pass is going to fill."""
        node, length = self.cache.follow(sequence.tokens)
        missing = len(sequence.tokens) - length
        headroom = int(_HEADROOM * self.cache.capacity) if self._holders else 0
        if self.cache.available < missing + len(self._holders) + headroom:
            self.cache.release(node)
            self._is_full = True
        else:
            del self._waiting[sequence]
            self._prefilling = self._holders[sequence] = _Holder(sequence, node, length)

    def _advance(self, holder: _Holder, plan: Prefill) -> bool:
        """Plan as many of the sequence's missing tokens as fit, and tell whether it is then ready."""
        tokens, cached = holder.sequence.tokens, holder.length
        start = self._start_of(holder, plan)
        end = min(len(tokens), start + self._max_tokens - len(plan.token_ids))
        if end > cached:
            holder.node = self.cache.extend(holder.node, tokens[cached:end])
            holder.length = end
        if end > start:
            plan.add(Segment(holder.node.path()[:end], end - start), tokens[start:end].tolist())
        if self.states and (end > start or end == len(tokens)):
            self._plan_states(self.states, holder, plan, range(start, end), cached)
        if end == len(tokens):
            plan.ready[holder.sequence] = plan.rows[holder.node.slots[-1]]
        return end == len(tokens)

    def _start_of(self, holder: _Holder, plan: Prefill) -> int:
        """How many of the sequence's tokens the pass need not add."""
        if not holder.length or holder.node.slots[-1] in plan.rows:
            return holder.length
        # The cache holds no output to draw from, so the last token is always computed.
        known = min(holder.length, len(holder.sequence.tokens) - 1)
        if self.states is None:
            return known
        can_continue = np.isin(holder.node.path()[:known], np.r_[self.states.slots(), list(plan.rows)])
        return int(np.flatnonzero(can_continue).max(initial=-1)) + 1

    def _plan_states(self, states: StateCache, holder: _Holder, plan: Prefill, depths: range, cached: int) -> None:
        """Say where the tokens at `depths` start from and which states to save. The first `cached` had slots."""
        path = holder.node.path()
        states.forget(path[cached:])
        if depths:
            before = int(path[depths.start - 1]) if depths.start else None
            if before in plan.rows:
                plan.parents.append(plan.rows[before])
            else:
                plan.parents.append(~len(plan.sources))
                plan.sources.append(EMPTY if before is None else states.read(before))
            plan.parents += range(len(plan.parents) - 1, len(plan.token_ids) - 1)

        def save(depth: int) -> Saved:
            saved = states.hold(int(path[depth]))
            plan.targets[saved.place] = plan.rows[saved.slot]
            return saved

        if holder.state:
            states.release(holder.state, stays=True)
        # Relatives will come to the fork, and siblings to the last token.
        last = len(holder.sequence.tokens) - 1
        for depth in (min(cached, last) - 1, last - 1):
            if 0 <= depth < depths.stop and path[depth] in plan.rows:
                states.release(save(depth), stays=True)
        holder.state = save(depths.stop - 1)

    def _plan_decode(self) -> Decode:
        while self.cache.available < len(self._holders):
            preempted = next(reversed(self._holders))
            self.release(preempted)
            self._waiting[preempted] = None
            self._waiting.move_to_end(preempted, last=False)
            self._is_full = True
        new_paths = [(self._start_decoding(holder), holder.node.path()) for holder in self._prefilled]
        self._prefilled = []
        return self._decode({holder: holder.sequence.tokens[-1] for holder in self._decoding}, new_paths)

    def _decode(self, tokens: Mapping[_Holder, int], new_paths: list[tuple[int, Indices]]) -> Decode:
        """Give each of these holders' tokens its slot."""
        rows: list[tuple[int, ...]] = []
        row_of_slot: dict[int, int] = {}
        ready = {}
        entries = []
        shared = 0
        for holder in self._decoding:
            shared = min(shared, holder.shared)
            token = tokens.get(holder)
            if token is None:
                continue
            holder.node = self.cache.step(holder.node, token)
            slot = holder.node.slots[-1]
            table_row = holder.table_row or 0
            entries.append((table_row, holder.length, slot))
            holder.length += 1
            places = self._move_state(holder, slot)
            if slot not in row_of_slot:
                row_of_slot[slot] = len(rows)
                rows.append((token, slot, table_row, holder.length, shared, *places))
                shared = holder.length
            ready[holder.sequence] = row_of_slot[slot]
        columns = np.array(rows).T
        token_ids, slots, table_rows, lengths, shared_lengths = columns[:5]
        new_entries = np.array(entries).T
        return Decode(token_ids, slots, table_rows, lengths, shared_lengths, ready, new_paths, new_entries, columns[5:])

    def _move_state(self, holder: _Holder, slot: int) -> tuple[int, int]:
        """The places of the holder's recurrent state before and after the token in `slot`."""
        before = holder.state
        if self.states is None or before is None:
            return EMPTY, EMPTY
        self.states.release(before, stays=False)
        holder.state = self.states.hold(slot)
        return before.place, holder.state.place

    def _start_decoding(self, holder: _Holder) -> int:
        """Sort it in beside its nearest relatives, and return its row of the slot table."""
        holder.opening = holder.sequence.tokens[:-1].tobytes()
        index = bisect(self._decoding, holder.opening, key=attrgetter("opening"))
        self._decoding.insert(index, holder)
        for first, second in pairwise(self._decoding[max(0, index - 1) : index + 2]):
            openings = np.frombuffer(first.opening, np.int64), np.frombuffer(second.opening, np.int64)
            second.shared = common_length(*openings)
        holder.table_row = self._free_table_rows.pop()
        return holder.table_row
