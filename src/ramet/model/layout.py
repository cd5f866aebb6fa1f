"""Converts between a module's tensors and the Hugging Face layout, which vLLM and users load.

They differ for a mixture of experts: the module stacks a layer's experts, and fuses their gate and up matrices, while
the files have a tensor for each matrix of each expert. Many multimodal models also have other names in their files.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ramet.errors import ConfigError

_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_LEFT_OVER = r"rotary_emb\.inv_freq$"


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        itemsize: int = getattr(torch, self.dtype).itemsize
        return math.prod(self.shape) * itemsize


def saved_weights(module: Any) -> dict[str, Tensor]:
    """What a checkpoint holds: the parameters, once each, and lasting buffers such as a router's bias."""
    return {name: each for name, each in module.state_dict().items() if name not in module.all_tied_weights_keys}


def published(module: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The weights in the Hugging Face layout. They are converted one by one, so only one is gathered at a time."""
    for name, weight in weights:
        for part, tensor in revert_weight_conversion(module, {name: weight}).items():
            yield part, tensor.contiguous()


def manifest(module: Any, weights: Iterable[tuple[str, Tensor]]) -> list[TensorSpec]:
    """The names, dtypes and shapes that `published` would give."""
    empty = ((name, torch.empty(each.shape, dtype=each.dtype, device="meta")) for name, each in weights)
    return [
        TensorSpec(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for name, tensor in published(module, empty)
    ]


class CheckpointReader:
    """Gives parts of a module's tensors from `stored` ones, which must be exactly those that the module has.

    As after `from_pretrained`, the module is then `published` under the names that it was read from.
    """

    def __init__(self, module: Any, stored: Mapping[str, Tensor], model_name: str) -> None:
        self._stored = stored
        self._model_name = model_name
        self._stored_names = _adopt_layout(module, stored)
        state = module.state_dict()
        tied = getattr(module, "all_tied_weights_keys", None) or {}
        self._parts = {name: self._parts_of(module, name, each) for name, each in state.items() if name not in tied}
        shapes = {part.name: part.shape for parts in self._parts.values() for part in parts}
        ignored = [_LEFT_OVER, *(module._keys_to_ignore_on_load_unexpected or ())]
        unknown = stored.keys() - shapes.keys() - {self._stored_names.get(name) for name in tied}
        unexpected = {name for name in unknown if not any(re.search(pattern, name) for pattern in ignored)}
        self._refuse("it lacks", shapes.keys() - stored.keys())
        self._refuse(f"{type(module).__name__} has no place for", unexpected)
        reshaped = {name for name in stored if name in shapes and stored[name].shape != shapes[name]}
        self._refuse("its config gives another shape to", reshaped)
        for name, source in tied.items():
            self._parts[name] = self._parts[source]

    def read(self, name: str, region: tuple[slice, ...]) -> Tensor:
        """Of a layer's experts, only those in the region are read."""
        parts = self._parts[name]
        if len(parts) == 1:
            return self._stored[parts[0].name][region]
        experts = [torch.cat([self._stored[part.name] for part in each]) for each in _by_expert(parts)[region[0]]]
        return torch.stack(experts)[(slice(None), *region[1:])]

    def _parts_of(self, module: Any, name: str, weight: Tensor) -> list[TensorSpec]:
        if name in self._stored_names:
            return [TensorSpec(self._stored_names[name], "", tuple(weight.shape))]
        parts = manifest(module, [(name, weight)])
        if [part.shape for part in parts] != [weight.shape] and not _is_stacked(module, name, weight):
            raise ConfigError(f"cannot load the model {self._model_name!r} in shards: {name} is stored in another form")
        return parts

    def _refuse(self, problem: str, names: set[str]) -> None:
        if names:
            raise ConfigError(
                f"cannot load the model {self._model_name!r}: {problem} {len(names)} weights, such as {min(names)}"
            )


def _adopt_layout(module: Any, stored: Iterable[str]) -> dict[str, str]:
    """Note on the module how its files differ from it. Returns the stored name of each tensor that is stored whole."""
    conversions = get_model_conversion_mapping(module)
    state = module.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    stored_names = {}
    for key in sorted(stored, key=dot_natural_key):
        name, converted = rename_source_key(key, renamings, converters, module.base_model_prefix, state)
        if key in state:
            stored_names[key] = key
        elif not converted:
            stored_names[name] = key
    module._weight_conversions = [each for each in conversions if each.was_used()]
    return stored_names


def _by_expert(parts: Iterable[TensorSpec]) -> list[list[TensorSpec]]:
    experts: dict[int, list[TensorSpec]] = {}
    for part in parts:
        found = _EXPERT.search(part.name)
        experts.setdefault(int(found[1]) if found else -1, []).append(part)
    return [experts[number] for number in sorted(experts)]


def _is_stacked(module: Any, name: str, weight: Tensor) -> bool:
    """Whether `CheckpointReader.read` undoes what `published` does to the weight, tried on a small one."""
    if weight.ndim != 3:
        return False
    trial = torch.arange(24.0).view(2, 4, 3)
    parts = dict(published(module, [(name, trial)]))
    experts = _by_expert(TensorSpec(part, "", ()) for part in parts)
    return len(experts) == 2 and all(
        torch.equal(torch.cat([parts[part.name] for part in each]), expected)
        for each, expected in zip(experts, trial, strict=True)
    )
