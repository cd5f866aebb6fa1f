"""The output head and its softmax on a CPU, one slice of the vocabulary at a time.

A slice is normalised while it is in the processor's cache, and later becomes its own gradient. Whole logits are by far
the largest tensors of a pass. They seldom fit a hole in the heap, which then grows from step to step.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ramet.model.layers import is_linear, plain_layers
from ramet.model.network import Network
from ramet.model.products import add_product, linear

_SLICE = 2048


def sliceable_weight(network: Network) -> Tensor | None:
    """The head's weight, if the logits are just a product with it."""
    layer: Any = network.head.layer
    is_plain = network.head.is_last and is_linear(layer) and layer.bias is None and plain_layers(layer)
    return layer.weight if is_plain else None


def target_logprobs(
    weight: Tensor,  # [vocabulary, width]
    hidden: Tensor,  # [nodes, width]
    temperature: float,
    rows: Tensor,  # [pairs]
    targets: Tensor,  # [pairs]
) -> Tensor:  # [pairs]
    """As `distribution.target_logprobs` of the logits. The backward pass adds to the weight's `grad` itself."""
    result: Tensor = _TargetLogprobs.apply(weight, hidden / (temperature or 1), rows, targets)  # type: ignore[no-untyped-call]
    return result


def _slices(vocabulary: int, rows: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each slice's tokens, the pairs whose target is among them, and those pairs' places in its flattened logits."""
    for start in range(0, vocabulary, _SLICE):
        stop = min(start + _SLICE, vocabulary)
        pairs = ((start <= targets) & (targets < stop)).nonzero()[:, 0]
        yield slice(start, stop), pairs, rows[pairs] * (stop - start) + targets[pairs] - start


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        target_logits = hidden.new_empty(len(targets))
        slices, maxima, sums = [], [], []
        for tokens, pairs, places in _slices(len(weight), rows, targets):
            logits = linear(hidden, weight[tokens])
            target_logits[pairs] = logits.take(places)
            maxima.append(logits.amax(-1))
            slices.append(logits.sub_(maxima[-1][:, None]).exp_())
            sums.append(slices[-1].sum(-1))
        tops = torch.stack(maxima)  # [slices, nodes]
        top = tops.amax(0)
        scales = (tops - top).exp_()
        total = (scales * torch.stack(sums)).sum(0)
        ctx.weight = weight
        ctx.save_for_backward(hidden, rows, targets, scales / total, *slices)
        return target_logits - top[rows] - total.log()[rows]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, targets, scales, *slices = ctx.saved_tensors  # A slice times its scale is the softmax.
        weight, grad_hidden = ctx.weight, None
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        scales = scales * gradient.new_zeros(len(hidden)).index_add_(0, rows, gradient, alpha=-1)
        parts = zip(_slices(len(weight), rows, targets), slices, scales, strict=True)
        for (tokens, pairs, places), kept, scale in parts:
            grad_logits = kept.mul_(scale[:, None])
            grad_logits.view(-1).index_add_(0, places, gradient[pairs])
            grad_hidden = add_product(grad_hidden, grad_logits, weight[tokens])
            if weight.requires_grad:
                add_product(weight.grad[tokens], grad_logits.T, hidden)
        return None, grad_hidden, None, None
