"""Finds the kinds of layer that nearly every model is made of, and lends them other `forward` methods for a pass.

A layer is known by what it computes in a trial, and not by its name. One that fails keeps its own code.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.functional import rms_norm, silu

Forwards: TypeAlias = Mapping[Module, Callable[..., Tensor]]


@contextmanager
def computing_with(forwards: Forwards) -> Iterator[None]:
    """Hooks still run. Afterwards the model is a stock one again."""
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


def plain_layers(module: Module) -> list[Any]:
    """Those whose weights are whole, in float32 and on the CPU, and whose `forward` is their class's."""

    def is_plain(weight: Tensor) -> bool:
        return type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32

    layers = (layer for layer in module.modules() if "forward" not in vars(layer))
    return [layer for layer in layers if all(map(is_plain, layer.parameters()))]


def is_linear(layer: Any) -> bool:
    return type(layer) is Linear


def is_rms_norm(layer: Any) -> bool:
    names = [name for name, _ in layer.named_parameters()]
    if names != ["weight"] or layer.weight.ndim != 1 or not hasattr(layer, "variance_epsilon"):
        return False
    weight = layer.weight
    return _computes(layer, len(weight), lambda rows: rms_norm(rows, weight.shape, weight, layer.variance_epsilon))


def is_gated_mlp(layer: Any) -> bool:
    children = dict(layer.named_children())
    if children.keys() - {"act_fn"} != {"gate_proj", "up_proj", "down_proj"}:
        return False
    gate, up, down = layer.gate_proj, layer.up_proj, layer.down_proj
    if not all(is_linear(each) and each.bias is None for each in (gate, up, down)):
        return False
    return _computes(layer, gate.in_features, lambda rows: down(silu(gate(rows)) * up(rows)))


@torch.no_grad()
def _computes(layer: Module, width: int, function: Callable[[Tensor], Tensor]) -> bool:
    """The rows' sizes lie far apart, to show an epsilon as well as a limit on large values. Their mean is not 0."""
    if len(signature(layer.forward).parameters) != 1:
        return False
    rows = torch.arange(3 * width).sin().add(0.5).view(1, 3, width) * torch.tensor([[1e-3], [1], [1e3]])
    try:
        expected = function(rows)
        return bool(((layer(rows) - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
    except Exception:  # It gives something else.
        return False
