"""Packs samples into prefix trees, and cuts a batch into trees that fit a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ramet.learner.routes import routes_between
from ramet.learner.sharing import in_order, inputs_of, size_of
from ramet.model.attention import Indices, Segment, common_length
from ramet.model.routing import Routes
from ramet.records import Sample

# What one more pass costs, in tokens: it reads every weight and adds to every gradient, however small it is.
_PASS_COST = 64
_SHORTEST_PREFIX = 32


@dataclass(frozen=True, slots=True)
class Tree:
    """Nodes in depth-first order, and for each sampled token in sample order, the node that predicts it.

    A teacher's top tokens follow the sampled ones as further targets.
    """

    token_ids: Indices  # [nodes]
    runs: list[Segment]
    predictors: Indices  # [targets]
    targets: Indices  # [targets]
    num_sampled: int
    routes: Routes | None = None
    """The sampler's, for each node."""

    def after(self, length: int) -> "Tree":
        """The tree without its first nodes, which must lie on every path and predict nothing. Paths count them."""
        first, *others = self.runs
        runs = [Segment(first.path, first.length - length), *others]
        routes = None if self.routes is None else self.routes[length:]
        predictors = self.predictors - length
        return replace(self, token_ids=self.token_ids[length:], runs=runs, predictors=predictors, routes=routes)


class SharedPrefix(NamedTuple):
    """A prefix that is computed for `first_batch`, and kept for the micro-batches that follow it and also list it."""

    token_ids: tuple[int, ...]
    first_batch: int


def pack(samples: Sequence[Sample], *, share: bool) -> Tree:
    """One node for each distinct (parent, token) pair. Without `share`, each turn is a chain of its own."""
    turns = [turn for sample in samples for turn in sample.turns]
    is_routed = all(turn.routes for turn in turns)
    token_ids, routes, predictors = [], [], {}
    runs: list[Segment] = []
    path = np.empty(0, dtype=np.int64)
    size = 0
    for index, inputs, shared in in_order(turns, share):
        tokens = np.array(inputs, dtype=np.int64)
        new = len(tokens) - shared
        # A run lists its whole path, so a turn that goes on from the end of the last run becomes a part of it.
        continued = runs.pop().length if new and runs and shared == len(runs[-1].path) else 0
        path = np.concatenate([path[:shared], np.arange(size, size + new)])
        if new:
            token_ids.append(tokens[shared:].copy())
            runs.append(Segment(path, continued + new))
            if is_routed:
                routes.append(routes_between(turns[index], shared, len(tokens)))
        predictors[index] = path[len(turns[index].prompt_ids) - 1 :].copy()
        size += new
    nodes = [np.concatenate([predictors[index] for index in range(len(turns))])]
    targets = [np.array([token for turn in turns for token in turn.token_ids], dtype=np.int64)]
    ends = accumulate(sample.num_sampled for sample in samples)
    for sample, end in zip(samples, ends, strict=True):
        if sample.teacher and sample.teacher.top_ids is not None:
            nodes.append(nodes[0][end - sample.num_sampled : end].repeat(sample.teacher.top_ids.shape[1]))
            targets.append(sample.teacher.top_ids.ravel())
    tree = Tree(np.concatenate(token_ids), runs, np.concatenate(nodes), np.concatenate(targets), len(targets[0]))
    return replace(tree, routes=np.concatenate(routes)) if is_routed else tree


class _ByOpening:
    """Samples sorted by their first turn's tokens, so that neighbours share the longest prefixes."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        openings = [inputs_of(sample.turns[0]) for sample in samples]
        self.order = sorted(range(len(samples)), key=openings.__getitem__)
        neighbours = pairwise(np.array(openings[index]) for index in self.order)
        self.shared = [0, *(common_length(first, second) for first, second in neighbours)]
        sizes = [size_of(samples[index], share=True) for index in self.order]
        self._nodes = [0, *accumulate(size - overlap for size, overlap in zip(sizes, self.shared, strict=False))]

    def nodes(self, start: int, end: int) -> int:
        """The most nodes that the samples from `start` to before `end` need together."""
        return self._nodes[end] - self._nodes[start] + self.shared[start]


class _ByLength:
    """Samples that share nothing, sorted by their longest turn. Each turn of a micro-batch is padded to its longest."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        longest = [max(turn.num_prompt + turn.num_sampled - 1 for turn in sample.turns) for sample in samples]
        self.order = sorted(range(len(samples)), key=longest.__getitem__)
        self.shared = [0] * len(samples)
        self._longest = sorted(longest)
        self._turns = [0, *accumulate(len(samples[index].turns) for index in self.order)]

    def nodes(self, start: int, end: int) -> int:
        return (self._turns[end] - self._turns[start]) * self._longest[end - 1]


def sorted_samples(samples: Sequence[Sample], share: bool) -> _ByOpening | _ByLength:
    return _ByOpening(samples) if share else _ByLength(samples)


def cut(samples: Sequence[Sample], budget: int, *, share: bool) -> list[list[int]]:
    """Split the samples' indices into micro-batches of at most `budget` nodes, repeating as few nodes as possible.

    A sample is never split, because its loss may couple its tokens; one that exceeds the budget goes alone.
    """
    ordered = sorted_samples(samples, share)
    # best[end] is the least waste of any cutting of order[:end], and where its last micro-batch starts.
    best = [(0, 0)]
    for end in range(1, len(samples) + 1):
        options: list[tuple[int, int]] = []
        for start in reversed(range(end)):
            if options and ordered.nodes(start, end) > budget:
                break
            options.append((best[start][0] + ordered.shared[start] + _PASS_COST, start))
        best.append(min(options))

    batches = []
    end = len(samples)
    while end:
        batches.append(ordered.order[best[end][1] : end])
        end = best[end][1]
    return batches[::-1]


def shared_prefixes(batches: Sequence[Sequence[Sample]]) -> list[list[SharedPrefix]]:
    """For each micro-batch, the prefixes that are worth keeping for it and its neighbours, from the shortest on."""
    stems = [common_prefix(batch) for batch in batches]
    shared = [common_length(first, second) for first, second in pairwise(stems)]
    found: list[list[SharedPrefix]] = [[] for _ in batches]
    spans = [(0, len(batches), 0)]
    while spans:
        start, end, depth = spans.pop()
        breaks = [index + 1 for index in range(start, end - 1) if shared[index] < depth + _SHORTEST_PREFIX]
        for first, last in pairwise([start, *breaks, end]):
            if last - first > 1:
                prefix = tuple(stems[first][: min(shared[first : last - 1])].tolist())
                spans.append((first, last, len(prefix)))
                for own in found[first:last]:
                    own.append(SharedPrefix(prefix, first))
    return found


def common_prefix(samples: Sequence[Sample]) -> Indices:
    """The tokens that all the samples' prompts begin with, short of a token that predicts a sampled one."""
    openings = (np.asarray(turn.prompt_ids.toarray())[:-1] for sample in samples for turn in sample.turns)
    prefix = next(openings).astype(np.int64)
    for opening in openings:
        prefix = prefix[: common_length(prefix, opening)]
    return prefix
