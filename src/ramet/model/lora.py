"""Low-rank adapters, through `peft`. It changes a stock module in place, so all else treats that as any other."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ramet.errors import ConfigError
from ramet.model.settings import LoraSettings

_CONFIG_FILE = "adapter_config.json"


def base_of(name: str) -> str | None:
    """The model that a folder holds an adapter for, if it holds one."""
    with suppress(OSError):
        if not Path(name, "config.json").exists():
            return str(json.loads(Path(name, _CONFIG_FILE).read_bytes())["base_model_name_or_path"])
    return None


def new_adapter(module: Any, settings: LoraSettings, base_name: str) -> Any:
    """Always the same one, so that an engine with its own copy of the weights starts from the learner's."""
    peft = _peft()
    targets = settings.target_modules or "all-linear"
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=settings.dim, lora_alpha=settings.alpha, target_modules=targets)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            adapter = peft.get_peft_model(module, config)
        except ValueError as error:
            raise ConfigError(f"policy.lora: {' '.join(str(error).split())}") from error
    adapted = adapter.base_model.targeted_module_names
    for target in settings.target_modules or ():
        if not any(f".{name}".endswith(f".{target}") for name in adapted):
            raise ConfigError(f"policy.lora.target_modules: the model has no layer called {target!r}")
    adapter.active_peft_config.base_model_name_or_path = base_name
    return adapter


def saved_adapter(module: Any, folder: str) -> Any:
    return _peft().PeftModel.from_pretrained(module, folder, is_trainable=True)


def name_in_base(name: str) -> str:
    """What a weight of an adapted module was called before."""
    return name.replace(".base_layer", "")


def save_adapter(adapter: Any, folder: Path, weights: Mapping[str, torch.Tensor] | None = None) -> None:
    """`weights` stand in for the adapter's own, under their names in the adapted module."""
    state = weights and {f"base_model.model.{name}": weight for name, weight in weights.items()}
    adapter.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # An empty model card.


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise ConfigError(f"LoRA needs Ramet's 'lora' extra ({error})") from error
    return peft
