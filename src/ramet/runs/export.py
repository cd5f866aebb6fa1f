"""What an export holds. Loaded without Ramet, it gives the sampler's log-probabilities and stops where that did."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ramet.chat.format import ChatFormat
from ramet.errors import ConfigError
from ramet.model import lora
from ramet.model.companions import Companions, read_processor_files
from ramet.model.fingerprints import MODEL, model_fingerprint
from ramet.model.folders import folder_of_model
from ramet.model.loading import (
    DECLARED_ENDS,
    as_id_list,
    load_config,
    load_end_ids,
    load_generation_config,
    load_module,
    load_tokenizer,
    save_module,
)
from ramet.model.multimodal import is_multimodal
from ramet.model.stacking import stacked
from ramet.runs.checkpoints import Checkpoint

logger = logging.getLogger(__name__)


def write_model(checkpoint: Checkpoint, policy: Mapping[str, Any], precision: str, folder: Path) -> None:
    """`policy` is that section of the run's saved config."""
    name, start, dtype = str(checkpoint.model_dir), policy["model_name"], getattr(torch, precision)
    _check_base(checkpoint)
    module, companions = load_module(name, dtype), _companions(checkpoint, policy)
    if _is_here(start) and is_multimodal(load_config(start)) and not _has_changed(start, checkpoint):
        # Earlier checkpoints have no processor, and some have only the text model.
        companions = replace(companions, processor_files=companions.processor_files or read_processor_files(start))
        if not is_multimodal(module.config):
            module = _with_towers(module, start, dtype)
    if not all(parameter.isfinite().all() for parameter in module.parameters()):
        raise ConfigError(f"the weights of {checkpoint.path} do not fit {precision}")
    save_module(module, folder)
    companions.save_pretrained(folder)


def write_adapter(checkpoint: Checkpoint, policy: Mapping[str, Any], folder: Path) -> None:
    """If the run began on an adapter, the export holds that one too."""
    base, *adapters = lora.lineage(str(checkpoint.model_dir))
    if len(adapters) > 1:
        _check_base(checkpoint)
        lora.save_adapter(stacked(adapters[-1]), folder)
    else:
        shutil.copytree(checkpoint.model_dir, folder)
    if not _is_here(base):
        return  # The adapter can be taken away from a machine that does not have its base model.
    _companions(checkpoint, policy).save_pretrained(folder)
    if _stops(str(folder)) != _stops(base):
        logger.warning(
            "An adapter is loaded with the generation config of %s, which does not stop where training did. Give "
            "`generate` the argument `generation_config=GenerationConfig.from_pretrained(<the export>)`.",
            base,
        )


def _companions(checkpoint: Checkpoint, policy: Mapping[str, Any]) -> Companions:
    name = str(checkpoint.model_dir)
    companions = Companions.of(name, load_tokenizer(name))
    has_own_config = (checkpoint.model_dir / "generation_config.json").exists()
    if not has_own_config or not hasattr(companions.generation, DECLARED_ENDS):
        # The checkpoint does not say where its run stopped, but the run's config does.
        tokenizer, declared = companions.tokenizer, load_end_ids(name, companions.tokenizer)
        end_ids = declared.union(policy["generation"].get("stop_token_ids") or ())
        if policy["tokenizer"].get("use_chat_template") is not False:
            end_ids |= ChatFormat(tokenizer, templated=bool(tokenizer.chat_template), declared_ends=declared).end_ids
        companions = companions.stopping_at(end_ids, policy["generation"].get("stop_strings"))
    # An export is a model in its own right, so all its end tokens are its own.
    delattr(companions.generation, DECLARED_ENDS)
    return companions


def _stops(name: str) -> tuple[set[int], set[str]]:
    generation = load_generation_config(name)
    return set(as_id_list(generation.eos_token_id)), set(generation.stop_strings or ())


def _check_base(checkpoint: Checkpoint) -> None:
    base = lora.base_of(str(checkpoint.model_dir))
    if base and _has_changed(base, checkpoint):
        raise ConfigError(f"the weights of {base} have changed since the adapter was trained on them")


def _has_changed(start: str, checkpoint: Checkpoint) -> bool:
    now = model_fingerprint(start)
    return bool(now and now != checkpoint.state["fingerprints"].get(MODEL, now))


def _is_here(name: str) -> bool:
    folder = folder_of_model(lora.lineage(name)[0])
    return bool(folder and (folder / "config.json").exists())


def _with_towers(text_model: Any, start: str, dtype: torch.dtype) -> Any:
    whole = load_module(start, dtype)
    whole.get_decoder().load_state_dict(text_model.get_decoder().state_dict())
    whole.get_output_embeddings().load_state_dict(text_model.get_output_embeddings().state_dict())
    return whole
