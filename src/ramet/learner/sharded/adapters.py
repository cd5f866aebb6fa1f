"""LoRA under a model's plans for tensor and expert parallelism, which know only its own layers.

The plans split the base layers as they would without an adapter. Each adapter then follows its layer:

- Of a linear layer's two factors, the one with the split dimension is split by the same style.
- The factors of fused experts stay whole, and a rank adds its part of their product to its part of the weight.
- Any other adapter has whole inputs and outputs, and needs nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ramet.errors import ConfigError
from ramet.learner.sharded.shards import region_of
from ramet.model import lora

_PARTIAL_GRADIENT = "replicated_with_grad_allreduce"


@contextmanager
def taken_off(module: Any) -> Iterator[None]:
    """In the block, each adapted layer is the stock one again."""
    wrappers = _wrappers(module)
    for name, wrapper in wrappers.items():
        module.set_submodule(name, wrapper.get_base_layer())
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            module.set_submodule(name, wrapper)


def follow_plans(module: Any, styles: Mapping[str, str], tensor_mesh: DeviceMesh) -> None:
    """Split the adapters of layers that have been split. `styles` is the tensor plan, by each layer's name."""
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    plan: dict[str, str] = {}
    for name, wrapper in _wrappers(module).items():
        layer = wrapper.get_base_layer()
        if isinstance(layer, torch.nn.Linear) and name in styles:
            for factor in _split_factors(layer, styles[name]):
                path = f"{name}.{factor}.{lora.NAME}"
                plan |= dict.fromkeys([f"{path}.weight", path], styles[name])
        while hasattr(wrapper, "parameter_name"):  # Those of one layer's weights are nested.
            if isinstance(wrapper.get_param(), DTensor):
                _adapt_own_part(wrapper, tensor_mesh.get_group())
            wrapper = wrapper.base_layer
    apply_tensor_parallelism(module, tensor_mesh, plan)


def _wrappers(module: Any) -> dict[str, Any]:
    """The outermost of `peft`'s layers, by the names of the layers that they wrap."""
    layers = module.named_modules()
    return {name: each for name, each in layers if hasattr(each, "get_base_layer") and lora.name_in_base(name) == name}


def _split_factors(layer: torch.nn.Linear, style: str) -> list[str]:
    if style == _PARTIAL_GRADIENT:
        return ["lora_A", "lora_B"]
    splits_inputs = isinstance(layer.weight, DTensor) and any(each.is_shard(1) for each in layer.weight.placements)
    return ["lora_A" if splits_inputs else "lora_B"]


def _adapt_own_part(wrapper: Any, tensor_group: dist.ProcessGroup) -> None:
    """`peft` would add the whole product, and before FSDP2 has gathered the experts."""
    from transformers.distributed.parallel_utils import _AllReduceBackward

    if not hasattr(wrapper, "get_delta_factors"):
        raise ConfigError("policy.lora: an adapter on experts that are split over ranks needs peft 0.22 or later")
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    plain_forward = experts.forward
    own_experts, own_rows, own_columns = region_of(wrapper.get_param())

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if wrapper.disable_adapters:
            return plain_forward(*arguments, **keywords)
        *factors, scale = wrapper.get_delta_factors(lora.NAME)  # [experts, rows, rank], [experts, rank, columns]
        # Each rank has only its own part's gradient. FSDP2 adds these up along the other axis.
        left, right = (_AllReduceBackward.apply(factor, tensor_group) for factor in factors)
        left, right = left[own_experts, own_rows], right[own_experts, :, own_columns]
        weight = experts._parameters[name]
        experts._parameters[name] = torch.baddbmm(weight.to_local(), left, right, alpha=scale)
        try:
            return plain_forward(*arguments, **keywords)
        finally:
            experts._parameters[name] = weight

    experts.forward = forward
    wrapper.forward = wrapper.base_layer.__call__
