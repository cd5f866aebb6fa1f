"""Checkpoints whose experts are in MXFP4, as gpt-oss is published. They are unpacked as they load, which is exact."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_BLOCKS, _SCALES = "_blocks", "_scales"


def is_packed(config: Any) -> bool:
    return quantization_of(config) == "mxfp4"


def quantization_of(config: Any) -> str | None:
    method: str | None = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    return method


@dataclass(frozen=True, slots=True)
class _Experts:
    """Stands for a tensor of [experts, inputs, outputs], of which only the experts in a region are unpacked."""

    blocks: Tensor  # [experts, outputs, inputs / 32, 16], with two values in a byte
    scales: Tensor  # [experts, outputs, inputs / 32]

    @property
    def shape(self) -> torch.Size:
        experts, outputs, blocks, block_bytes = self.blocks.shape
        return torch.Size((experts, 2 * blocks * block_bytes, outputs))

    def __getitem__(self, region: tuple[slice, ...]) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts = convert_moe_packed_tensors(self.blocks[region[0]], self.scales[region[0]])
        return experts[(slice(None), *region[1:])]


class Unpacked(Mapping[str, Any]):
    """Stored tensors under the names and shapes that they would have without MXFP4."""

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        self._stored = stored
        stems = {name.removesuffix(_BLOCKS) for name in stored if name.endswith(_BLOCKS)}
        self._packed = {stem for stem in stems if stem + _SCALES in stored}
        parts = {stem + ending for stem in self._packed for ending in (_BLOCKS, _SCALES)}
        self._names = sorted(stored.keys() - parts | self._packed)

    def __getitem__(self, name: str) -> Any:
        if name in self._packed:
            return _Experts(self._stored[name + _BLOCKS], self._stored[name + _SCALES])
        return self._stored[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
