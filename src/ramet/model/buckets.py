"""A module's weights in buckets. Each holds tensors in the Hugging Face layout, back to back as bytes.

Wider types come first in a bucket, so every tensor starts at a multiple of its element size and is read in place.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ramet.model import layout
from ramet.model.layout import TensorSpec

BUCKET_BYTES = 512 << 20


@dataclass(frozen=True, slots=True)
class Bucket:
    weights: tuple[str, ...]
    """Their names in the module."""
    tensors: tuple[TensorSpec, ...]
    """What they become, in the order of the bytes."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def cut(module: Any, dtype: torch.dtype) -> list[Bucket]:
    """All that a checkpoint holds, with the parameters in `dtype`. A weight is never split, however large."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    groups: list[dict[str, list[TensorSpec]]] = []
    filled = 0
    for name, weight in layout.saved_weights(module).items():
        empty = torch.empty(weight.shape, dtype=dtype if name in parameters else weight.dtype, device="meta")
        if not groups or filled + empty.nbytes > BUCKET_BYTES:
            groups.append({})
            filled = 0
        groups[-1][name] = layout.manifest(module, [(name, empty)])
        filled += empty.nbytes
    return [Bucket(tuple(group), _widest_first(group.values())) for group in groups]


def pack(module: Any, bucket: Bucket, weights: Iterable[tuple[str, Tensor]], device: torch.device) -> Tensor:
    """The bucket's bytes, from the whole tensors of its `weights`."""
    packed = torch.empty(bucket.nbytes, dtype=torch.uint8, device=device)
    pieces = packed.split([tensor.nbytes for tensor in bucket.tensors])
    places = {
        tensor.name: piece.view(getattr(torch, tensor.dtype)).view(tensor.shape)
        for tensor, piece in zip(bucket.tensors, pieces, strict=True)
    }
    for name, tensor in layout.published(module, weights):
        places[name].copy_(tensor)
    return packed


def _widest_first(parts: Iterable[list[TensorSpec]]) -> tuple[TensorSpec, ...]:
    tensors = [tensor for part in parts for tensor in part]
    return tuple(sorted(tensors, key=lambda tensor: -getattr(torch, tensor.dtype).itemsize))
