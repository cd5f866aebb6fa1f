"""Makes one adapter of several that were trained on top of each other.

Low-rank updates add, so their factors side by side are exactly their sum. A trial pass checks the result.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ramet.errors import ConfigError
from ramet.model import lora, multimodal
from ramet.model.loading import load_module, reading

_TRIAL_TOKENS = 16
_ROUNDING = 1e-3


class _Target(NamedTuple):
    name: str
    is_parameter: bool
    """Fused experts are no layers of their own, so `peft` adapts their weight."""


class _Factors(NamedTuple):
    down: Tensor  # [experts, rank, inputs]
    up: Tensor  # [outputs, rank, experts]


@dataclass(slots=True)
class _Changes:
    factors: dict[_Target, list[_Factors]] = field(default_factory=lambda: defaultdict(list))
    whole: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """The weights of each layer that an adapter has replaced."""


@torch.no_grad()
def stacked(name: str) -> Any:
    """The adapter `name` and those below it, as one adapter of the whole model that they rest on."""
    base, *folders = lora.lineage(name)
    changes, expected = _read_changes(base, folders)
    module = load_module(base, torch.float32)
    if expected.shape[-1] != len(module.get_input_embeddings().weight):
        module.resize_token_embeddings(expected.shape[-1], mean_resizing=False)
    adapter = _adapter_with(module, base, changes)
    if (_trial(module) - expected).norm() > _ROUNDING * expected.norm():
        raise _not_low_rank(folders[0])
    return adapter


def _read_changes(base: str, folders: list[str]) -> tuple[_Changes, Tensor]:
    """What the adapters change, and the trial's logits once they are all merged."""
    module = load_module(base, torch.float32)
    changes = _Changes()
    vocabulary = len(module.get_input_embeddings().weight)
    replaced: set[str] = set()
    for folder in folders:
        with reading(folder):
            adapter = lora.saved_adapter(module, folder)
            config = adapter.active_peft_config
            if config.peft_type != "LORA" or config.use_dora or config.lora_bias or config.bias != "none":
                raise _not_low_rank(folder)
            for target, factors, scale in _low_rank_layers(module):
                changes.factors[target].append(_Factors(factors.down, factors.up * scale))
            # These come of `modules_to_save` and `trainable_token_indices`.
            wrapper = lora.import_peft().utils.other.AuxiliaryTrainingWrapper
            replaced.update(name for name, layer in module.named_modules() if isinstance(layer, wrapper))
            module = lora.merged(adapter)
    if len(module.get_input_embeddings().weight) != vocabulary:
        ends = module.get_input_embeddings(), module.get_output_embeddings()
        replaced.update(multimodal.name_of(module, layer) for layer in ends)
    changes.whole = {name: module.get_submodule(name).state_dict() for name in sorted(replaced)}
    for target in list(changes.factors):
        if any(f"{target.name}.".startswith(f"{name}.") for name in replaced):
            del changes.factors[target]
    return changes, _trial(module)


def _adapter_with(module: Any, base: str, changes: _Changes) -> Any:
    # One rank for all layers, filled up with zeros, since servers know no other kind of adapter.
    rank = max(sum(each.down.shape[1] for each in parts) for parts in changes.factors.values())
    options = {
        "r": rank,
        "lora_alpha": rank,
        "target_modules": [target.name for target in changes.factors if not target.is_parameter],
        "target_parameters": [target.name for target in changes.factors if target.is_parameter] or None,
        "modules_to_save": list(changes.whole) or None,
    }
    adapter = lora.adapt(module, str(Path(base).resolve()) if Path(base).is_dir() else base, options)
    for target, factors, _ in _low_rank_layers(module):
        down = torch.cat([each.down for each in changes.factors[target]], dim=1)
        up = torch.cat([each.up for each in changes.factors[target]], dim=1)
        factors.down.zero_()[:, : down.shape[1]] = down
        factors.up.zero_()[:, : up.shape[1]] = up
    for name, weights in changes.whole.items():
        module.get_submodule(name).modules_to_save[lora.NAME].load_state_dict(weights)
    return adapter


def _low_rank_layers(module: Any) -> Iterator[tuple[_Target, _Factors, float]]:
    """Each target with its factors, which are views of the adapter's weights, and the scale of their product."""
    for name, layer in module.named_modules():
        if not isinstance(layer, lora.import_peft().tuners.lora.LoraLayer):
            continue
        if lora.NAME in layer.lora_embedding_A:
            down, up = layer.lora_embedding_A[lora.NAME], layer.lora_embedding_B[lora.NAME]
        else:
            down, up = layer.lora_A[lora.NAME].weight, layer.lora_B[lora.NAME].weight
        rank = layer.r[lora.NAME]
        factors = _Factors(down.data.view(len(down) // rank, rank, -1), up.data.view(len(up), rank, -1))
        parameter = getattr(layer, "parameter_name", None)
        path = f"{name}.{parameter}" if parameter else name
        yield _Target(lora.name_in_base(path), bool(parameter)), factors, layer.scaling[lora.NAME]


def _trial(module: Any) -> Tensor:  # -> [tokens, vocabulary]
    token_ids = torch.linspace(0, len(module.get_input_embeddings().weight) - 1, _TRIAL_TOKENS).long()
    logits: Tensor = module.eval()(input_ids=token_ids[None], use_cache=False).logits[0]
    return logits


def _not_low_rank(folder: str) -> ConfigError:
    return ConfigError(
        f"the run began on the adapter {folder}, which is more than a low-rank update of its base model, so the two "
        "cannot be written as one adapter. Export the merged model, without --adapter"
    )
