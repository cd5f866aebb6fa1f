"""From the tensors of a module to those of the Hugging Face layout, which has each expert's matrices apart."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


def published(module: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """One weight is taken at a time, so that the weights need never all be whole at once."""
    for name, weight in weights:
        for part, tensor in revert_weight_conversion(module, {name: weight}).items():
            yield part, tensor.contiguous()


def manifest(module: Any, weights: Iterable[tuple[str, Tensor]]) -> list[Entry]:
    """What `published` would give."""
    empty = ((name, torch.empty(each.shape, dtype=each.dtype, device="meta")) for name, each in weights)
    return [
        Entry(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for name, tensor in published(module, empty)
    ]
