"""The sizes of a model that decide how much memory it takes, read off its modules without their weights."""

from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Linear, Parameter
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import ConfigError
from ramet.model.layers import is_swiglu, rms_norm_form
from ramet.model.lora import new_adapter
from ramet.model.multimodal import text_layers
from ramet.model.recurrent.mixers import Mixer, find_mixers
from ramet.model.routing import experts_of
from ramet.model.settings import LoraSettings

_FUSED_ACTIVATIONS, _PLAIN_ACTIVATIONS = 1.05, 2.0
"""What a layer keeps for the backward pass, over the inputs and outputs of its matrix products."""
_WITHOUT_ATTENTION = {"linear_attention", "mamba", "conv", "mlp", "moe"}
_TRIAL_TOKENS = 256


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
    state_bytes: int = 0
    """A sequence's states in all recurrent layers."""
    mixers: int = 0
    mixer_bytes: int = 0
    """A token's activations in all of them. `layer_bytes` includes its share."""
    heads: int = 1
    kv_heads: int = 1
    merged_bytes: int = 0
    """Of a layer's fused experts, if they have an adapter. A pass merges it into a copy of them, which it keeps."""

    @classmethod
    def of(cls, module: Any, dtype: torch.dtype, lora: LoraSettings | None = None, *, fused: bool = True) -> Self:
        """`lora` is an adapter that the module has yet to get."""
        config = module.config.get_text_config()
        layers = list(config.per_layer_config)

        embeddings = {id(module.get_input_embeddings().weight), id(module.get_output_embeddings().weight)}
        used = {each for layer in text_layers(module) for each in layer.parameters(recurse=False)}
        mixers = find_mixers(module)
        used -= {each for mixer in mixers for each in mixer.layer.parameters()}
        matrices = [each for each in used if each.ndim > 1 and id(each) not in embeddings]
        active_experts = max(getattr(layer, "num_experts_per_tok", None) or 1 for layer in layers)
        features = sum(sum(each.shape[-2:]) * (active_experts if each.ndim == 3 else 1) for each in matrices)
        is_fused = fused and dtype.itemsize == 2 and _has_fused_layers(module)
        activations = features / len(layers) * (_FUSED_ACTIVATIONS if is_fused else _PLAIN_ACTIVATIONS)

        hidden_size = module.get_input_embeddings().weight.shape[-1]
        state_bytes, mixer_bytes = _mixer_bytes(mixers, hidden_size, dtype)
        kinds = getattr(config, "layer_types", None) or [None] * len(layers)
        attending = [layer for layer, kind in zip(layers, kinds, strict=False) if kind not in _WITHOUT_ATTENTION]

        parameters = sum(each.numel() for each in module.parameters())
        adapter = merged = 0
        if lora and experts_of(module):
            adapter, merged = _adapter_on_experts(module, lora.dim, tuple(lora.target_modules or ()))
        if lora:
            adapter += _adapter_on_linear_layers(module, lora)
        return cls(
            parameters=parameters + adapter,
            trained_parameters=adapter if lora else parameters,
            itemsize=dtype.itemsize,
            layers=len(layers),
            hidden_size=module.get_output_embeddings().weight.shape[-1],
            vocabulary=config.vocab_size,
            kv_bytes=sum(map(_kv_features, attending)) * dtype.itemsize,
            query_bytes=max(_heads(layer) * _head_width(layer) for layer in layers) * dtype.itemsize,
            layer_bytes=int(activations * dtype.itemsize + mixer_bytes / len(layers)),
            is_adapted=lora is not None,
            can_recompute=any(isinstance(layer, GradientCheckpointingLayer) for layer in module.modules()),
            state_bytes=state_bytes,
            mixers=len(mixers),
            mixer_bytes=mixer_bytes,
            heads=max(map(_heads, layers)),
            kv_heads=min(map(_kv_heads, layers)),
            merged_bytes=merged * dtype.itemsize // len(layers),
        )

    @property
    def weight_bytes(self) -> int:
        return self.parameters * self.itemsize


def _mixer_bytes(mixers: list[Mixer], width: int, dtype: torch.dtype) -> tuple[int, int]:
    """A sequence's states and a token's activations in all mixers. Fast kernels keep less than is counted here."""
    one_of_each_kind = {type(mixer.layer): mixer for mixer in mixers}
    counted = {kind: _count(mixer, width, dtype) for kind, mixer in one_of_each_kind.items()}
    sizes = [counted[type(mixer.layer)] for mixer in mixers]
    return sum(state for state, _ in sizes), sum(token for _, token in sizes)


def _count(mixer: Mixer, width: int, dtype: torch.dtype) -> tuple[int, int]:
    """Runs a copy of the mixer on the meta device."""
    weights = {
        id(each): Parameter(torch.empty(each.shape, dtype=dtype, device="meta")) for each in mixer.layer.parameters()
    }
    known = {each.untyped_storage() for each in weights.values()}
    saved = set()

    def note(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage())
        return tensor

    hidden = torch.empty(1, _TRIAL_TOKENS, width, dtype=dtype, device="meta", requires_grad=True)
    try:
        with torch.enable_grad(), saved_tensors_hooks(note, lambda tensor: tensor):
            _, state = deepcopy(mixer, weights)(hidden, {})
    except Exception:  # It is no mixer, or its kernels need a device.
        return 0, 2 * dtype.itemsize * sum(sum(each.shape[:2]) for each in mixer.layer.parameters())
    return sum(each.nbytes for each in state.values()), sum(each.nbytes() for each in saved - known) // _TRIAL_TOKENS


def _heads(layer: Any) -> int:
    return getattr(layer, "num_attention_heads", 1)


def _head_width(layer: Any) -> int:
    stated = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
    return stated or getattr(layer, "hidden_size", 1) // _heads(layer)


def _kv_heads(layer: Any) -> int:
    return getattr(layer, "num_key_value_heads", None) or _heads(layer)


def _kv_features(layer: Any) -> int:
    value_width = getattr(layer, "v_head_dim", None) or _head_width(layer)
    return _kv_heads(layer) * (_head_width(layer) + value_width)


def _has_fused_layers(module: Any) -> bool:
    one_of_each_kind = {type(layer): layer for layer in module.modules()}.values()
    return any(map(is_swiglu, one_of_each_kind)) and any(map(rms_norm_form, one_of_each_kind))


def _adapter_on_linear_layers(module: Any, lora: LoraSettings) -> int:
    endings = tuple(f".{target}" for target in lora.target_modules or ())
    head = module.get_output_embeddings()
    features = 0
    used = set(text_layers(module))
    for name, layer in module.named_modules():
        is_target = f".{name}".endswith(endings) if endings else layer is not head
        if is_target and isinstance(layer, Linear) and layer in used:
            features += layer.in_features + layer.out_features
    return lora.dim * features


@lru_cache(maxsize=1)
def _adapter_on_experts(module: Any, rank: int, targets: tuple[str, ...]) -> tuple[int, int]:
    """Its parameters, and those of the weights that it is on. Only `peft` can tell which fused weights it adapts."""
    weights = {id(each): Parameter(torch.empty_like(each, device="meta")) for each in module.parameters()}
    adapted = deepcopy(module, weights)
    try:
        with torch.device("meta"):
            new_adapter(adapted, LoraSettings(dim=rank, target_modules=list(targets) or None), "")
    except ConfigError:  # Loading the model reports it.
        return 0, 0
    wrappers = [layer for layer in adapted.modules() if hasattr(layer, "parameter_name")]
    factors = [each for layer in wrappers for each in (*layer.lora_A.parameters(), *layer.lora_B.parameters())]
    return sum(each.numel() for each in factors), sum(layer.get_param().numel() for layer in wrappers)
