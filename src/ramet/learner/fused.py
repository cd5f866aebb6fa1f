"""The learner's common layers on a CPU, with backward passes that keep less and copy less than autograd's.

They add to a weight's `grad` themselves, where autograd would make a tensor of the weight's size for every pass.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import Embedding, Module
from torch.nn.functional import embedding, silu

from ramet.model.layers import Forwards, is_gated_mlp, is_linear, is_rms_norm, plain_layers
from ramet.model.products import add_product, linear


def fused_forwards(module: Module) -> Forwards:
    forwards: dict[Module, Any] = {}
    for layer in plain_layers(module):
        if is_linear(layer):
            forwards[layer] = partial(_Linear.apply, layer.weight, layer.bias)
        elif is_rms_norm(layer):
            forwards[layer] = partial(_RmsNorm.apply, layer.weight, layer.variance_epsilon)
        elif is_gated_mlp(layer):
            weights = layer.gate_proj.weight, layer.up_proj.weight, layer.down_proj.weight
            forwards[layer] = partial(_GatedMlp.apply, *weights)
        elif type(layer) is Embedding and layer.max_norm is None and not layer.scale_grad_by_freq:
            forwards[layer] = partial(_Embedding.apply, layer.weight, layer.padding_idx)
    return forwards


def _rows(tensor: Tensor) -> Tensor:  # [..., width] -> [rows, width]
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _add_weight_grad(weight: Tensor, inputs: Tensor, gradient: Tensor) -> None:
    if weight.requires_grad:
        weight.grad = add_product(weight.grad, _rows(gradient).T, _rows(inputs))


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, needs_bias, needs_inputs = ctx.needs_input_grad
        gradient = gradient.contiguous()
        _add_weight_grad(ctx.weight, ctx.saved_tensors[0], gradient)
        grad_inputs = linear(gradient, ctx.weight.T) if needs_inputs else None
        return None, _rows(gradient).sum(0) if needs_bias else None, grad_inputs


class _GatedMlp(Function):
    """Keeps two tensors of the inner width, where autograd keeps four."""

    @staticmethod
    def forward(ctx: Any, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, inputs: Tensor) -> Tensor:
        gate, up = linear(inputs, gate_weight), linear(inputs, up_weight)
        ctx.weights = gate_weight, up_weight, down_weight
        ctx.save_for_backward(inputs, gate, up)
        return linear(silu(gate).mul_(up), down_weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate, up = ctx.saved_tensors
        gate_weight, up_weight, down_weight = ctx.weights
        gradient = gradient.contiguous()
        activated = silu(gate)
        _add_weight_grad(down_weight, activated * up, gradient)
        inner = linear(gradient, down_weight.T)
        grad_up = activated.mul_(inner)
        grad_gate = torch.ops.aten.silu_backward(inner.mul_(up), gate, grad_input=inner)
        _add_weight_grad(up_weight, inputs, grad_up)
        _add_weight_grad(gate_weight, inputs, grad_gate)
        grad_inputs = add_product(_rows(linear(grad_up, up_weight.T)), _rows(grad_gate), gate_weight)
        return None, None, None, grad_inputs.view_as(inputs)


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, epsilon: float, inputs: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scale = norm.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(weight, inputs, scale)
        return inputs.mul(scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Uses the kernel of a layer norm whose mean is 0. That also centres the gradient, which is then undone."""
        weight, inputs, scale = ctx.saved_tensors
        gradient, scale = gradient.contiguous(), scale.contiguous()
        wanted = [True, ctx.needs_input_grad[0], False]
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return grad_weight, None, grad_inputs.add_((gradient @ weight)[..., None].mul_(scale).div_(len(weight)))


class _Embedding(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, padding: int | None, token_ids: Tensor) -> Tensor:
        ctx.weight, ctx.padding, ctx.token_ids = weight, padding, token_ids.flatten()
        return embedding(token_ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        trained = ctx.token_ids != (-1 if ctx.padding is None else ctx.padding)
        total = torch.zeros_like(ctx.weight) if ctx.weight.grad is None else ctx.weight.grad
        ctx.weight.grad = total.index_add_(0, ctx.token_ids[trained], _rows(gradient)[trained])
        return None, None, None
