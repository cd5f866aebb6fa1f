"""Which micro-batches each data-parallel rank computes, and which prefixes it keeps for them.

Ranks need each other's shards in every pass, forward and backward. So all their schedules have one shape: equally many
micro-batches, and prefixes that begin and end at the same ones. Where a rank has no work, its entry is empty.

Each rank is dealt a stretch of related samples, such as a group, at the same time as the others: that is a wave. All
compute their stretch's prefix, then its trees in equally many rounds, and then the prefix's backward pass.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, zip_longest
from typing import NamedTuple

from ramet.learner.tree import SharedPrefix, common_prefix, cut, shared_prefixes, sorted_samples
from ramet.records import Sample

# A pass gathers every weight, however small it is. That is taken to cost this share of the largest one.
_PASS_COST = 1 / 16
# A schedule that computes more than so many times the distinct tokens is only taken if it is so many times as fast.
_TOLERATED_REPETITION = 1.1
_WORTHWHILE_SPEEDUP = 1.25


@dataclass(frozen=True, slots=True)
class Schedule:
    """One rank's micro-batches, as indices of samples, and the prefixes of each from the shortest on."""

    batches: list[list[int]] = field(default_factory=list)
    prefixes: list[list[SharedPrefix]] = field(default_factory=list)


def deal(
    samples: Sequence[Sample], budget: int, ranks: int, *, share: bool = True, keep_prefixes: bool = True
) -> list[Schedule]:
    """Each rank's schedule. A micro-batch has at most `budget` nodes with its prefixes, unless it is one sample."""
    if not samples:
        return [Schedule() for _ in range(ranks)]
    if ranks > 1:
        return _Dealer(samples, budget, ranks, share, keep_prefixes).schedules()
    batches = cut(samples, budget, share=share)
    members = [[samples[index] for index in batch] for batch in batches]
    return [Schedule(batches, shared_prefixes(members) if keep_prefixes else [[] for _ in batches])]


class _Wave(NamedTuple):
    trees: list[list[range]]  # [ranks, rounds]
    prefixes: list[int]  # [ranks]
    """The lengths of those that are worth a pass of their own, and otherwise 0."""
    time: int
    """In tokens. Every pass lasts as long as it does on the rank that has most to do."""
    tokens: int


class _Dealer:
    """Tries several ways of cutting the sorted samples into stretches. A `range` is one of places in their order."""

    def __init__(self, samples: Sequence[Sample], budget: int, ranks: int, share: bool, keep_prefixes: bool) -> None:
        self._samples = samples
        self._budget = budget
        self._ranks = ranks
        self._pass_cost = math.ceil(budget * _PASS_COST)
        self._sorted = sorted_samples(samples, share)
        self._all = range(len(samples))
        self._longest_prefixes = [
            len(common_prefix([samples[index]])) if keep_prefixes else 0 for index in self._sorted.order
        ]
        self._parts = cache(self._find_parts)
        self._wave = cache(self._find_wave)

    def schedules(self) -> list[Schedule]:
        stem, waves = self._waves(min(self._candidates(), key=self._cost))
        outer = [self._shared_prefix(self._all, stem, 0)] if stem else []
        schedules = [Schedule() for _ in range(self._ranks)]
        for wave in waves:
            for schedule, trees, length in zip(schedules, wave.trees, wave.prefixes, strict=True):
                inner = [self._shared_prefix(trees[0], length, len(schedule.batches))] if any(wave.prefixes) else []
                for tree in trees:
                    schedule.batches.append(self._sorted.order[tree.start : tree.stop])
                    schedule.prefixes.append(outer + inner)
        return schedules

    def _candidates(self) -> Iterator[list[range]]:
        """Whole stretches may leave ranks idle, and divided ones repeat their prefix."""
        for starts in self._families():
            fewest = len(self._packed(starts, self._all.stop, self._budget))
            places = self._ranks * math.ceil(fewest / self._ranks)
            stretches = self._largest_first(self._evenly(starts, self._all.stop, places))
            yield stretches
            yield from self._divided(stretches, places + self._ranks)
            full_waves, last_wave = stretches[: places - self._ranks], stretches[places - self._ranks :]
            for divided in self._divided(last_wave, self._ranks):
                yield full_waves + divided

    def _families(self) -> list[tuple[int, ...]]:
        """Where families of samples start, for ever longer prefixes that make a family. At last each is on its own."""
        shared = self._sorted.shared
        common = min(shared[1:], default=0)
        found: list[tuple[int, ...]] = []
        length = 1
        while not found or len(found[-1]) < len(shared):
            found.append(tuple(place for place in self._all if shared[place] < common + length))
            length *= 4
        return list(dict.fromkeys(found))

    def _divided(self, stretches: list[range], places: int) -> Iterator[list[range]]:
        """One more part at a time, for the stretch whose parts are the largest."""
        counts = dict.fromkeys(stretches, 1)
        for _ in range(places - len(stretches)):
            divisible = [stretch for stretch in stretches if counts[stretch] < len(stretch)]
            if not divisible:
                return
            largest = max(divisible, key=lambda stretch: self._nodes(self._parts(stretch, counts[stretch])[0]))
            counts[largest] += 1
            yield [part for stretch in stretches for part in self._parts(stretch, counts[stretch])]

    def _cost(self, stretches: list[range]) -> tuple[float, int]:
        """The time that the ranks take, and then the tokens that they compute."""
        stem, waves = self._waves(stretches)
        time = stem + sum(wave.time for wave in waves)
        tokens = stem * self._ranks + sum(wave.tokens for wave in waves)
        repeats_much = tokens > _TOLERATED_REPETITION * self._nodes(self._all)
        return time * (_WORTHWHILE_SPEEDUP if repeats_much else 1), tokens

    def _waves(self, stretches: list[range]) -> tuple[int, list[_Wave]]:
        """The length of the stem, a prefix that every rank keeps throughout, and waves of stretches of like size."""
        stretches = self._largest_first(stretches)
        starts = range(0, len(stretches), self._ranks)
        stem = self._prefix(self._all, 0, len(starts))
        return stem, [self._wave(tuple(stretches[start : start + self._ranks]), stem) for start in starts]

    def _find_wave(self, stretches: tuple[range, ...], stem: int) -> _Wave:
        rounds = max(len(self._packed(stretch, stretch.stop, self._budget)) for stretch in stretches)
        trees: list[list[range]] = [[range(0)] * rounds for _ in range(self._ranks)]
        prefixes = [0] * self._ranks
        new_nodes = []
        for rank, stretch in enumerate(stretches):
            parts = self._parts(stretch, rounds)
            trees[rank][: len(parts)] = parts
            prefixes[rank] = self._prefix(stretch, stem, rounds)
            new_nodes.append([self._nodes(part) - (prefixes[rank] or stem) for part in parts])
        passes: list[Sequence[int]] = list(zip_longest(*new_nodes, fillvalue=0))
        if any(prefixes):
            passes.append([length - stem for length in prefixes if length])
        time = sum(max(sizes) + self._pass_cost for sizes in passes)
        return _Wave(trees, prefixes, time, sum(map(sum, passes)))

    def _prefix(self, stretch: range, kept: int, uses: int) -> int:
        """The length of the stretch's prefix, or 0 if what it adds to the `kept` tokens is not worth a pass."""
        start, stop = stretch.start, stretch.stop
        length = min(self._longest_prefixes[start:stop] + self._sorted.shared[start + 1 : stop])
        added = length - kept
        # A single token would take the decoding kernels of recurrent layers, which have no backward pass.
        return length if added > 1 and added * (uses - 1) >= self._pass_cost else 0

    def _shared_prefix(self, tree: range, length: int, first_batch: int) -> SharedPrefix:
        token_ids = common_prefix([self._samples[self._sorted.order[tree.start]]])[:length]
        return SharedPrefix(tuple(token_ids.tolist()), first_batch)

    def _find_parts(self, stretch: range, most: int) -> list[range]:
        return self._largest_first(self._evenly(stretch, stretch.stop, most))

    def _evenly(self, starts: Sequence[int], stop: int, most: int) -> list[range]:
        """At `most` so many ranges that begin at some of the `starts`, of which the largest is as small as can be."""
        sizes = range(self._sorted.nodes(starts[0], stop))
        least = bisect_left(sizes, True, key=lambda nodes: len(self._packed(starts, stop, nodes)) <= most)
        return self._packed(starts, stop, least)

    def _packed(self, starts: Sequence[int], stop: int, budget: int) -> list[range]:
        """As few ranges that begin at some of the `starts` as the budget allows."""
        chosen = [starts[0]]
        for start, end in pairwise([*starts[1:], stop]):
            if self._sorted.nodes(chosen[-1], end) > budget:
                chosen.append(start)
        return [range(start, end) for start, end in pairwise([*chosen, stop])]

    def _largest_first(self, ranges: list[range]) -> list[range]:
        return sorted(ranges, key=self._nodes, reverse=True)

    def _nodes(self, places: range) -> int:
        return self._sorted.nodes(places.start, places.stop)
