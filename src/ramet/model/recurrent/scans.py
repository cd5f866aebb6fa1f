"""Faster forms of the scans that `transformers` falls back on for a CPU.

Its chunked scans pad every piece to a long chunk, and its decoding steps copy the state many times.
"""

import math
from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from ramet.model.rebinding import rebound

_CHUNKED_SCANS = ("torch_chunk_gated_delta_rule", "mamba2_chunk_scan")
_CHUNK = 32


def with_faster_scans(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A mixer's stock `forward`, bound to the functions here."""
    stock = unwrap(forward).__globals__
    steps = {
        "causal_conv1d_update": _convolution_step,
        "torch_recurrent_gated_delta_rule": _delta_step,
        "mamba2_selective_state_update": _mamba_step,
    }
    chunked = {name: partial(_in_short_chunks, stock[name]) for name in _CHUNKED_SCANS if name in stock}
    return rebound(forward, steps | chunked)


def _in_short_chunks(stock: Callable[..., Any], inputs: Tensor, *arguments: Any, **options: Any) -> Any:
    length = inputs.shape[1]
    options["chunk_size"] = math.ceil(length / math.ceil(length / _CHUNK))
    return stock(inputs, *arguments, **options)


def _convolution_step(
    inputs: Tensor,  # [sequences, channels, 1]
    state: Tensor,  # [sequences, channels, taps], with the channels last in memory
    weight: Tensor,  # [channels, taps]
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Moves the state on, in place."""
    window = state.mT.copy_(torch.cat([state.mT[:, 1:], inputs.mT], 1))
    output = (window * weight.T.float().contiguous()).sum(1)
    if bias is not None:
        output += bias
    if activation is not None:
        output = ACT2FN[activation](output)
    return output.to(inputs.dtype)[..., None]


def _delta_step(
    query: Tensor,  # [sequences, 1, key_heads, key_width]
    key: Tensor,
    value: Tensor,  # [sequences, 1, heads, width]
    *,
    g: Tensor,  # [sequences, 1, heads], the logarithm of the decay
    beta: Tensor,
    initial_state: Tensor,  # [sequences, heads, key_width, width]
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule. The key and the query read the old state in one product."""
    readers = torch.cat([key, query], 1).transpose(1, 2).float()
    if use_qk_l2norm_in_kernel:
        readers = readers * (readers.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    readers = readers.repeat_interleave(value.shape[2] // key.shape[2], 1)
    decay = g[:, 0, :, None, None].float().exp()
    recalled, answer = (readers @ initial_state * decay).unbind(2)
    key, query = readers.unbind(2)
    correction = (value[:, 0] - recalled) * beta[:, 0, :, None]
    output = (answer + (key * query).sum(-1, keepdim=True) * correction) * key.shape[-1] ** -0.5
    state = initial_state.mul_(decay).addcmul_(key[..., None], correction[:, :, None])
    return output[:, None].to(value.dtype), state


def _mamba_step(
    state: Tensor,  # [sequences, heads, width, state_size]
    inputs: Tensor,  # [sequences, heads, width]
    step: Tensor,  # [sequences, heads, width]
    rate: Tensor,  # [heads, width, state_size], the same throughout a head
    into_state: Tensor,  # [sequences, groups, state_size]
    from_state: Tensor,
    skip: Tensor,  # [heads, width]
    *,
    dt_bias: Tensor,
    **_: Any,
) -> Tensor:
    """Mamba2's update, in place."""
    step = softplus(step + dt_bias).float()
    state.mul_((step * rate[..., 0]).exp()[..., None])
    grouped = state.view(*into_state.shape[:2], -1, state.shape[-1])
    grouped.addcmul_((step * inputs).reshape(*grouped.shape[:3], 1), into_state[:, :, None])
    output = from_state[:, :, None].to(state.dtype) @ grouped.mT
    return (output.view_as(inputs) + inputs * skip).to(inputs.dtype)
