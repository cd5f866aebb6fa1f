"""The sizes of a model that decide how much memory it takes, read off its modules without their weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.nn import Linear
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.model.layers import is_swiglu, rms_norm_form
from ramet.model.multimodal import text_layers
from ramet.model.settings import LoraSettings

_FUSED_ACTIVATIONS, _PLAIN_ACTIVATIONS = 1.05, 2.0
"""What a layer keeps for the backward pass, over the inputs and outputs of its matrix products."""


@dataclass(frozen=True, slots=True)
class Footprint:
    parameters: int
    trained_parameters: int
    itemsize: int
    """The bytes of one value in the compute dtype."""
    layers: int
    hidden_size: int
    vocabulary: int
    kv_bytes: int
    """A token's keys and values in all layers."""
    query_bytes: int
    """A token's queries in one layer."""
    layer_bytes: int
    """A token's activations in one layer."""
    is_adapted: bool
    can_recompute: bool

    @classmethod
    def of(cls, module: Any, dtype: torch.dtype, lora: LoraSettings | None = None, *, fused: bool = True) -> Self:
        """`lora` is an adapter that the module has yet to get."""
        config = module.config.get_text_config()
        layers = list(config.per_layer_config)

        embeddings = {id(module.get_input_embeddings().weight), id(module.get_output_embeddings().weight)}
        used = {each for layer in text_layers(module) for each in layer.parameters(recurse=False)}
        matrices = [each for each in used if each.ndim > 1 and id(each) not in embeddings]
        active_experts = max(getattr(layer, "num_experts_per_tok", None) or 1 for layer in layers)
        features = sum(sum(each.shape[-2:]) * (active_experts if each.ndim == 3 else 1) for each in matrices)
        is_fused = fused and dtype.itemsize == 2 and _has_fused_layers(module)
        activations = features / len(layers) * (_FUSED_ACTIVATIONS if is_fused else _PLAIN_ACTIVATIONS)

        parameters = sum(each.numel() for each in module.parameters())
        adapter = _adapter_parameters(module, lora) if lora else 0
        return cls(
            parameters=parameters + adapter,
            trained_parameters=adapter if lora else parameters,
            itemsize=dtype.itemsize,
            layers=len(layers),
            hidden_size=module.get_output_embeddings().weight.shape[-1],
            vocabulary=config.vocab_size,
            kv_bytes=sum(map(_kv_features, layers)) * dtype.itemsize,
            query_bytes=max(_heads(layer) * _head_width(layer) for layer in layers) * dtype.itemsize,
            layer_bytes=int(activations * dtype.itemsize),
            is_adapted=lora is not None,
            can_recompute=any(isinstance(layer, GradientCheckpointingLayer) for layer in module.modules()),
        )

    @property
    def weight_bytes(self) -> int:
        return self.parameters * self.itemsize


def _heads(layer: Any) -> int:
    return getattr(layer, "num_attention_heads", 1)


def _head_width(layer: Any) -> int:
    stated = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
    return stated or getattr(layer, "hidden_size", 1) // _heads(layer)


def _kv_features(layer: Any) -> int:
    kv_heads = getattr(layer, "num_key_value_heads", None) or _heads(layer)
    value_width = getattr(layer, "v_head_dim", None) or _head_width(layer)
    return kv_heads * (_head_width(layer) + value_width)


def _has_fused_layers(module: Any) -> bool:
    one_of_each_kind = {type(layer): layer for layer in module.modules()}.values()
    return any(map(is_swiglu, one_of_each_kind)) and any(map(rms_norm_form, one_of_each_kind))


def _adapter_parameters(module: Any, lora: LoraSettings) -> int:
    endings = tuple(f".{target}" for target in lora.target_modules or ())
    head = module.get_output_embeddings()
    features = 0
    used = set(text_layers(module))
    for name, layer in module.named_modules():
        is_target = f".{name}".endswith(endings) if endings else layer is not head
        if is_target and isinstance(layer, Linear) and layer in used:
            features += layer.in_features + layer.out_features
    return lora.dim * features
