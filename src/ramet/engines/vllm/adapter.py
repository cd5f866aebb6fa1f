"""An adapter as `peft` writes it, brought into the form that vLLM takes, and the flags that a server needs for it.

vLLM knows a layer by its name in the base checkpoint's files, which is not always its name in the module. It takes the
fused experts of a layer only as a pair: `experts.base_layer` for the gate and up matrices, and `experts` for the down.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ramet.errors import ConfigError
from ramet.model import layout
from ramet.model.lora import CONFIG_FILE, KEY_PREFIX

WEIGHTS_FILE = "adapter_model.safetensors"

_INNER, _EXPERTS = ".base_layer", ".experts"
_KEY = re.compile(rf"{re.escape(KEY_PREFIX)}(.+?)(\.base_layer)?(\.lora_.+)")
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Key(NamedTuple):
    layer: str
    inner: str
    """Not empty for the first of two adapted weights of one layer."""
    factor: str

    @classmethod
    def of(cls, name: str) -> "Key":
        found = _KEY.fullmatch(name)
        if found is None:
            raise ConfigError(f"policy.lora: vLLM takes only low-rank factors, and the adapter also has {name}")
        return cls(*found.groups(""))

    def __str__(self) -> str:
        return KEY_PREFIX + "".join(self)


class AdapterFormat:
    """The form of all versions of the adapter in `folder`. `module` is its base model, and need not have weights."""

    def __init__(self, module: Any, folder: Path) -> None:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            keys = [Key.of(name) for name in file.keys()]  # noqa: SIM118
        layers = {key.layer: module.get_submodule(key.layer) for key in keys}
        ends = module.get_input_embeddings(), module.get_output_embeddings()
        self._rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
        self._names = {name: _stored_name(module, name, layer) for name, layer in layers.items()}
        experts = {name for name, layer in layers.items() if _holds_experts(layer)}
        self._unpaired = experts - {key.layer for key in keys if key.inner}
        self._adapts_down = any(name.endswith("down_proj") for name in config.get("target_parameters") or ())
        self.has_experts = bool(experts)
        self.has_embeddings = any(layer in ends for layer in layers.values())
        if self._rank > _RANKS[-1]:
            raise ConfigError(
                f"policy.lora.dim: gives the adapter a rank of {self._rank}, and vLLM takes at most {_RANKS[-1]}"
                + " (fused experts have twice the dim)" * self.has_experts
            )

    def flags(self) -> list[str]:
        """The flags that `vllm serve` needs for this adapter."""
        flags = ["--enable-lora", f"--max-lora-rank={next(rank for rank in _RANKS if rank >= self._rank)}"]
        if self.has_experts:
            flags.append("--enable-mixed-moe-lora-format")
        if self.has_embeddings:  # It leaves them out unless they are named.
            flags += ["--lora-target-modules", *sorted({name.rpartition(".")[2] for name in self._names.values()})]
        return flags

    def convert(self, folder: Path) -> None:
        """Rewrite the adapter in place."""
        if not self._unpaired and all(name == stored for name, stored in self._names.items()):
            return
        tensors = {Key.of(name): tensor for name, tensor in load_file(folder / WEIGHTS_FILE).items()}
        for layer in self._unpaired:
            tensors |= self._paired(layer, tensors)
        renamed = {str(key._replace(layer=self._names[key.layer])): tensor for key, tensor in tensors.items()}
        save_file(renamed, folder / "converted", {"format": "pt"})
        (folder / "converted").replace(folder / WEIGHTS_FILE)

    def _paired(self, layer: str, tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """The factors of a layer's experts, with zeros for the matrices that are not adapted."""
        factors = ".lora_A.weight", ".lora_B.weight"
        a, b = (tensors[Key(layer, "", factor)] for factor in factors)
        ranks, inputs, outputs = len(a), a.shape[1], len(b)
        if self._adapts_down:
            gate_up, down = (a.new_zeros(ranks, outputs), b.new_zeros(2 * inputs, ranks)), (a, b)
        else:
            gate_up, down = (a, b), (a.new_zeros(ranks, outputs // 2), b.new_zeros(inputs, ranks))
        keys = [Key(layer, inner, factor) for inner in (_INNER, "") for factor in factors]
        return dict(zip(keys, [*gate_up, *down], strict=True))


def _holds_experts(layer: torch.nn.Module) -> bool:
    return any(name != "weight" and weight.ndim == 3 for name, weight in layer.named_parameters(recurse=False))


def _stored_name(module: Any, name: str, layer: Any) -> str:
    if not _holds_experts(layer):
        parts = layout.manifest(module, [(f"{name}.weight", layer.weight)])
        return parts[0].name.removesuffix(".weight") if len(parts) == 1 else name
    if not hasattr(layer, "gate_up_proj"):
        raise ConfigError(
            f"policy.lora.target_modules: vLLM cannot take a fused adapter for {name}, whose experts have no gate. "
            "Name only other layers"
        )
    stored = layout.manifest(module, [(f"{name}.down_proj", layer.down_proj)])[0].name
    block, found, _ = stored.partition(f"{_EXPERTS}.")
    return block + _EXPERTS if found else name
