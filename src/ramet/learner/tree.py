"""Packs samples into prefix trees, and cuts a batch into trees that fit a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from ramet.model.attention import Indices, Run, common_length
from ramet.records import Sample, Turn

# What one more pass costs, in tokens: it reads every weight and adds to every gradient, however small it is.
_PASS_COST = 64


@dataclass(frozen=True, slots=True)
class Tree:
    """Nodes in depth-first order, and for each sampled token in sample order, the node that predicts it."""

    token_ids: Indices  # [nodes]
    runs: list[Run]
    predictors: Indices  # [sampled tokens]
    targets: Indices  # [sampled tokens]


def _inputs(turn: Turn) -> tuple[int, ...]:
    # A turn's last token is a target, but nothing is predicted from it.
    return turn.prompt_ids + turn.token_ids[:-1]


def pack(samples: Sequence[Sample], *, share: bool) -> Tree:
    """One node for each distinct (parent, token) pair. Without `share`, each turn is a chain of its own."""
    turns = [turn for sample in samples for turn in sample.turns]
    inputs = [_inputs(turn) for turn in turns]
    token_ids, runs, predictors = [], [], {}
    previous = path = np.empty(0, dtype=np.int64)
    size = 0
    # In sorted order, no earlier sequence shares more with this one than its neighbour does.
    for index in sorted(range(len(turns)), key=inputs.__getitem__):
        tokens = np.array(inputs[index], dtype=np.int64)
        shared = common_length(previous, tokens) if share else 0
        new = len(tokens) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + new)])
        if new:
            token_ids.append(tokens[shared:])
            runs.append(Run(path, new))
        predictors[index] = path[len(turns[index].prompt_ids) - 1 :]
        previous, size = tokens, size + new
    return Tree(
        np.concatenate(token_ids),
        runs,
        np.concatenate([predictors[index] for index in range(len(turns))]),
        np.array([token for turn in turns for token in turn.token_ids], dtype=np.int64),
    )


def size_of(sample: Sample, *, share: bool) -> int:
    """The nodes that a sample needs on its own."""
    return len(pack([sample], share=share).token_ids)


def cut(samples: Sequence[Sample], budget: int, *, share: bool) -> list[list[int]]:
    """Split the samples' indices into micro-batches of at most `budget` nodes, repeating as few nodes as possible.

    A sample is never split, because its loss may couple its tokens; one that exceeds the budget goes alone.
    """
    openings = [_inputs(sample.turns[0]) for sample in samples]
    order = sorted(range(len(samples)), key=openings.__getitem__)
    neighbours = pairwise(np.array(openings[index]) for index in order)
    shared = [0, *(common_length(first, second) if share else 0 for first, second in neighbours)]
    sizes = [size_of(samples[index], share=share) for index in order]
    nodes = [0, *accumulate(size - overlap for size, overlap in zip(sizes, shared, strict=False))]

    # best[end] is the least waste of any cutting of order[:end], and where its last micro-batch starts.
    best = [(0, 0)]
    for end in range(1, len(order) + 1):
        options: list[tuple[int, int]] = []
        for start in reversed(range(end)):
            if options and nodes[end] - nodes[start] + shared[start] > budget:
                break
            options.append((best[start][0] + shared[start] + _PASS_COST, start))
        best.append(min(options))

    batches, end = [], len(order)
    while end:
        batches.append(order[best[end][1] : end])
        end = best[end][1]
    return batches[::-1]
