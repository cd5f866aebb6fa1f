"""Recognises the layers that nearly every model is made of, and swaps in other `forward` methods for a pass.

A layer is recognised by what it computes in a trial, and not by its name. One that fails the trial keeps its own code.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from copy import copy
from functools import partial
from inspect import signature
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import Identity, LeakyReLU, Linear, Module
from torch.nn.functional import rms_norm, silu
from torch.utils.checkpoint import checkpoint

Forwards: TypeAlias = Mapping[Module, Callable[..., Any]]

_PROJECTIONS = {"gate_proj", "up_proj", "down_proj"}


class NormForm(NamedTuple):
    epsilon: float
    offset: float
    """What is added to the weight."""


@contextmanager
def computing_with(forwards: Forwards) -> Iterator[None]:
    """Within the block, each layer uses its entry as `forward`. Its hooks still run."""
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


def checkpointed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Activation checkpointing: the function is computed again in the backward pass, if there is one.

    It then sees the context variables of the forward pass.
    """

    def run(*arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*arguments, **keywords)
        context = copy_context()

        def in_context(*arguments: Any, **keywords: Any) -> Any:
            return context.copy().run(function, *arguments, **keywords)

        return checkpoint(in_context, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)

    return run


def stock_layers(module: Module) -> list[Any]:
    """The layers whose `forward` is their class's."""
    return [layer for layer in module.modules() if "forward" not in vars(layer)]


def plain_layers(module: Module) -> list[Any]:
    """The stock layers whose weights are unsharded, in float32 and on the CPU."""

    def is_plain(weight: Tensor) -> bool:
        return type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32

    return [layer for layer in stock_layers(module) if all(map(is_plain, layer.parameters()))]


def is_linear(layer: Any) -> bool:
    return type(layer) is Linear


def rms_norm_form(layer: Any) -> NormForm | None:
    """None if it is no RMS norm. The trial uses its own weight, so the layer's may have any dtype and device."""
    epsilon = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if not isinstance(epsilon, float) or [name for name, _ in layer.named_parameters()] != ["weight"]:
        return None
    if layer.weight.ndim != 1:
        return None
    weight = torch.arange(len(layer.weight)).cos() + 2
    probe = copy(layer)
    probe._parameters = {"weight": weight}
    for offset in (0.0, 1.0):
        expected = partial(rms_norm, normalized_shape=weight.shape, weight=offset + weight, eps=epsilon)
        if _computes(probe, len(weight), expected):
            return NormForm(epsilon, offset)
    return None


def is_rms_norm(layer: Any) -> bool:
    """Whether it is an RMS norm without an offset."""
    return hasattr(layer, "variance_epsilon") and rms_norm_form(layer) == (layer.variance_epsilon, 0)


def is_swiglu(layer: Any) -> bool:
    """Whether it gives `down_proj(silu(gate_proj(x)) * up_proj(x))`, whatever those three are."""
    if layer._modules.keys() - {"act_fn"} != _PROJECTIONS:
        return False
    if any(name.partition(".")[0] not in _PROJECTIONS for name, _ in layer.named_parameters()):
        return False
    gate, up, down = Identity(), LeakyReLU(0.3), LeakyReLU(0.6)
    probe = copy(layer)
    probe._modules = layer._modules | {"gate_proj": gate, "up_proj": up, "down_proj": down}
    return _computes(probe, 16, lambda rows: down(silu(gate(rows)) * up(rows)))


def is_gated_mlp(layer: Any) -> bool:
    """Whether it is a SwiGLU whose projections are plain linear layers without a bias."""
    if not is_swiglu(layer):
        return False
    projections = layer.gate_proj, layer.up_proj, layer.down_proj
    return all(is_linear(each) and each.bias is None for each in projections)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # [1, heads, tokens, width], [1, tokens, width]
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


@torch.no_grad()
def is_rotary(function: Callable[..., Any]) -> bool:
    """Whether `function(query, key, cos, sin)` returns the query and the key, each `rotated`."""
    query, key = torch.arange(96.0).sin().view(2, 1, 2, 3, 8)
    cos, sin = torch.arange(48.0).cos().view(2, 1, 3, 8)
    try:
        found = torch.stack(function(query, key, cos, sin))
        return torch.allclose(found, torch.stack([rotated(query, cos, sin), rotated(key, cos, sin)]), atol=1e-5)
    except Exception:  # It takes something else.
        return False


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
