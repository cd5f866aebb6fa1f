"""The `forward` methods that are swapped into a stock model's layers on a GPU, and that call Triton kernels.

Each falls back on the layer's own code for an input that its kernel was not tried on. The projections are called as
they are, so adapters and sharded weights need nothing special.
"""

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.nn import Module

from ramet.model.layers import Forwards, NormForm, is_rotary, is_swiglu, rms_norm_form, stock_layers
from ramet.model.rebinding import rebound

_ROTARY = "apply_rotary_pos_emb"


def norm_forwards(module: Module) -> Forwards:
    forms = {layer: rms_norm_form(layer) for layer in stock_layers(module)}
    return {layer: partial(_norm, layer, form) for layer, form in forms.items() if form is not None}


def mlp_forwards(module: Module) -> Forwards:
    return {layer: partial(_mlp, layer) for layer in stock_layers(module) if is_swiglu(layer)}


def rotary_forwards(module: Module) -> Forwards:
    """The rotary embedding is no layer, but a function that attention layers call.

    Each such layer gets its own code, bound to another function of that name.
    """
    layers = stock_layers(module)
    forwards: dict[Module, Callable[..., Any]] = {}
    for kind in {type(layer) for layer in layers}:
        method = unwrap(kind.forward)
        if not isinstance(method, FunctionType) or _ROTARY not in method.__code__.co_names:
            continue
        stock = method.__globals__.get(_ROTARY)
        if stock is not None and is_rotary(stock):
            forward = rebound(kind.forward, {_ROTARY: partial(_rotary, stock)})
            forwards |= {layer: MethodType(forward, layer) for layer in layers if type(layer) is kind}
    return forwards


def _norm(layer: Any, form: NormForm, inputs: Tensor) -> Any:
    from ramet.model.kernels.norm import rms_norm

    if inputs.dtype != layer.weight.dtype or inputs.shape[-1:] != layer.weight.shape:
        return type(layer).forward(layer, inputs)
    return rms_norm(inputs, layer.weight, *form)


def _mlp(layer: Any, inputs: Tensor) -> Any:
    from ramet.model.kernels.swiglu import swiglu

    return layer.down_proj(swiglu(layer.gate_proj(inputs), layer.up_proj(inputs)))


def _rotary(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    from ramet.model.kernels.rotary import rotate

    if options or len(arguments) != 4:
        return stock(*arguments, **options)
    query, key, cos, sin = arguments
    is_whole = all(each.ndim == 4 and (len(each), *each.shape[2:]) == cos.shape for each in (query, key))
    if not is_whole or len(cos) != 1 or cos.requires_grad or not query.dtype == key.dtype == cos.dtype:
        return stock(*arguments)
    return rotate(query, cos, sin), rotate(key, cos, sin)
