"""Makes sparse attention choose the same keys, whether a token is decoded or read with its whole sequence.

An indexer, as in DeepSeek's and GLM's sparse attention, keeps each query's best keys by `topk`. Its scores pass through
a ReLU, so many are exactly 0, and how `topk` breaks a tie depends on the length of the row. That is the sequence so far
in the sampler, and the whole sequence in the learner. Here a tie always goes to the earlier key.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ramet.model.topk import WithTopK, watching_topk

_TRIAL_LENGTHS = 12, 24


def settle_ties(module: Any, run: Callable[[int], object]) -> None:
    """`run` makes a plain pass over so many tokens."""
    for layer in _indexers(module, run):
        layer.forward = partial(_forward, layer)


def _indexers(module: Any, run: Callable[[int], object]) -> list[Any]:
    """The layers that choose among more candidates when the sequence is longer, which a router does not."""
    with watching_topk(module) as calls:
        for length in _TRIAL_LENGTHS:
            run(length)
    candidates: defaultdict[Any, set[int]] = defaultdict(set)
    for call in calls:
        candidates[call.caller].add(call.candidates)
    return [layer for layer, counts in candidates.items() if len(counts) > 1]


def _forward(layer: Any, *arguments: Any, **keywords: Any) -> Any:
    with WithTopK(_stable_topk):
        return type(layer).forward(layer, *arguments, **keywords)


def _stable_topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
