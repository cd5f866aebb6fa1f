"""Decides which tokens the next forward pass computes.

Sequences are served oldest first, and those that hold cache slots are always the oldest ones. When slots run out,
the youngest holder gives its slots back and is computed again later, so the oldest sequence always advances. A plan
depends only on the sequences and their order.
"""

from dataclasses import dataclass, field

import numpy as np

from ramet.engines.local.cache import ROOT, PrefixCache
from ramet.engines.local.sequence import Sequence
from ramet.model.attention import Indices, Run


@dataclass
class Plan:
    """One forward pass. `ready` maps each sequence that can then draw a token to the row that predicts it."""

    token_ids: list[int] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=dict)
    """The row of each cache slot that the pass computes, in row order."""
    runs: list[Run] = field(default_factory=list)
    ready: dict[Sequence, int] = field(default_factory=dict)

    def add(self, run: Run, token_ids: list[int]) -> None:
        self.runs.append(run)
        self.token_ids += token_ids
        for slot in run.path[-run.length :].tolist():
            self.rows[slot] = len(self.rows)


class _Path:
    """The cache slots of a sequence's first `length` tokens."""

    def __init__(self, sequence: Sequence) -> None:
        self._slots = np.empty(sequence.max_length, dtype=np.int64)
        self.length = 0
        self.last = ROOT

    @property
    def slots(self) -> Indices:
        return self._slots[: self.length]

    def append(self, slot: int) -> None:
        self._slots[self.length] = self.last = slot
        self.length += 1


class Scheduler:
    def __init__(self, capacity: int, max_tokens: int) -> None:
        self.cache = PrefixCache(capacity)
        self._max_tokens = max_tokens
        self._paths: dict[Sequence, _Path] = {}

    def plan(self, sequences: list[Sequence]) -> Plan:
        plan = Plan()
        for sequence in sequences:
            if sequence not in self._paths and not self._admit(sequence):
                break
            if not self._advance(sequence, plan):
                break
        return plan

    def release(self, sequence: Sequence) -> None:
        if path := self._paths.pop(sequence, None):
            self.cache.release(path.slots.tolist())

    def _admit(self, sequence: Sequence) -> bool:
        """Take a sequence in, if that leaves a slot for the next token of each older one."""
        older = len(self._paths)
        path = self._paths[sequence] = _Path(sequence)
        self._follow(sequence, path)
        if self.cache.available < len(sequence.tokens) - path.length + older:
            self.release(sequence)
        return sequence in self._paths

    def _follow(self, sequence: Sequence, path: _Path) -> None:
        """Hold the slots that exist already, including those that this pass is going to fill."""
        for token in sequence.tokens[path.length :]:
            slot = self.cache.hold(path.last, token)
            if slot is None:
                return
            path.append(slot)

    def _advance(self, sequence: Sequence, plan: Plan) -> bool:
        """Plan as many of the sequence's missing tokens as fit, and tell whether it is then ready."""
        path = self._paths[sequence]
        self._follow(sequence, path)
        room = self._max_tokens - len(plan.token_ids)
        missing = sequence.tokens[path.length : path.length + room]
        while self.cache.available < len(missing) and (youngest := next(reversed(self._paths))) is not sequence:
            self.release(youngest)
        if missing := missing[: self.cache.available]:
            for token in missing:
                path.append(self.cache.add(path.last, token))
            plan.add(Run(path.slots, len(missing)), missing)
        if path.length < len(sequence.tokens):
            return False
        if path.last not in plan.rows:
            # The cache holds keys and values, but not the output that the next token is drawn from.
            if not room:
                return False
            plan.add(Run(path.slots, 1), sequence.tokens[-1:])
        plan.ready[sequence] = plan.rows[path.last]
        return True
