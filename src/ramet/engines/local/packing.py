"""Decoding on a CPU multiplies a few rows by every weight, which is faster with copies that are laid out for it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from ramet.model import products
from ramet.model.layers import Forwards, computing_with, is_linear, is_rms_norm, plain_layers
from ramet.model.network import Network

_SMALLEST = 1 << 16
"""For a layer with fewer weights, oneDNN's call costs more than it saves."""
_MAX_BYTES = 4 << 30


class PackedWeights:
    """The copies are made on first use. Whoever changes the weights must `clear` them, which frees their memory."""

    def __init__(self, network: Network) -> None:
        plain = plain_layers(network.module)
        layers = [each for each in plain if is_linear(each) and each.weight.numel() >= _SMALLEST]
        families = _families(network, layers) if layers and products.HAS_ONEDNN else []
        totals = accumulate(sum(layer.weight.nbytes for layer in family) for family in families)
        self._families = [family for family, total in zip(families, totals, strict=True) if total <= _MAX_BYTES]
        self._norms = list(filter(is_rms_norm, plain))
        self._forwards: dict[Module, Callable[..., Tensor]] = {}

    def forwards(self) -> Forwards:
        if not self._forwards:
            self._forwards = {layer: _norm_of(layer) for layer in self._norms}
            for family in self._families:
                product = _Product(family)
                self._forwards |= {layer: partial(product.part, index) for index, layer in enumerate(family)}
        return self._forwards

    def clear(self) -> None:
        self._forwards = {}


def _norm_of(layer: Any) -> Callable[[Tensor], Tensor]:
    """An RMS norm in half the usual number of calls, which on a few rows are all that it costs."""
    root = len(layer.weight) ** 0.5
    weight = layer.weight * root
    floor = torch.tensor(layer.variance_epsilon**0.5 * root)
    return lambda rows: (rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True).hypot_(floor)).mul_(weight)


class _Product:
    """One product for several layers. The first to be given an input computes it for the others too."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._widths = [layer.out_features for layer in layers]
        self._weight = products.packed(torch.cat([each.weight for each in layers]) if layers[1:] else layers[0].weight)
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._inputs: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self._widths[index])
        if inputs is not self._inputs or index not in self._parts:
            whole = products.linear(inputs, self._weight, self._bias)
            self._parts = dict(enumerate(whole.split_with_sizes(self._widths, -1)))
        part = self._parts.pop(index)
        self._inputs = inputs if self._parts else None
        return part


@torch.no_grad()
def _families(network: Network, layers: Sequence[Any]) -> list[list[Any]]:
    """The layers, grouped by the very input that they are given in a trial, as query, key and value are.

    Their outputs will be slices of a wider tensor, so the trial also shows whether the model can take those.
    """
    inputs: dict[Module, Tensor] = {}

    def note(layer: Any, given: Tensor) -> Tensor:
        inputs[layer] = given
        return pad(products.linear(given, layer.weight, layer.bias), (0, 1))[..., :-1]

    try:
        with computing_with({layer: partial(note, layer) for layer in layers}):
            network.on_chain([3, 4])
    except RuntimeError:
        inputs.clear()
    families = defaultdict(list)
    for layer in layers:
        families[id(inputs.get(layer, layer)), layer.bias is None].append(layer)
    return list(families.values())
