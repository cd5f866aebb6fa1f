"""Model folders and Hub models: reading them, with errors in words, and writing them."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import Mxfp4Config

from ramet.errors import ConfigError
from ramet.model import lora, multimodal, mxfp4
from ramet.model.devices import free_bytes, is_gpu, less_margin
from ramet.model.network import Network
from ramet.model.openmp import share_cores
from ramet.model.policy import Policy
from ramet.model.routing import CannotReplay, experts_of, find_routers
from ramet.model.settings import ModelSettings, RewardModelSettings

logger = logging.getLogger(__name__)

DECLARED_ENDS = "declared_eos_token_id"
"""A checkpoint's `eos_token_id` lists all that its run stops at, and this entry the model's own among them.

Otherwise one environment's end tokens would end every environment's turns once the run resumes.
"""

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def pick_device(settings: ModelSettings | RewardModelSettings) -> torch.device:
    if settings.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(settings.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"there is no device {device}; torch sees {torch.cuda.device_count()} GPUs")
    return device


def precision_of(settings: ModelSettings | RewardModelSettings, device: torch.device) -> str:
    if settings.precision != "auto":
        return settings.precision
    return "bfloat16" if device.type == "cuda" else "float32"


def load_tokenizer(name: str) -> Any:
    if (Path(name) / "checkpoints").is_dir() or (Path(name) / "state.json").exists():
        raise ConfigError(f"{name} is a run or a checkpoint; its model is in checkpoints/step_N/model")
    source = _nearest_with(name, *_TOKENIZER_FILES)
    with reading(name):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        tokenizer.chat_template = tokenizer.chat_template or _processor_template(source)
    # For a folder without tokenizer files, transformers makes up an empty tokenizer of the model's type.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ConfigError(f"cannot load the model {name!r}: it has no tokenizer")
    return tokenizer


def _nearest_with(name: str, *files: str) -> str:
    """The nearest of an adapter and the models beneath it that has one of the files."""
    base, *adapters = lora.lineage(name)
    return next((each for each in reversed(adapters) if any(Path(each, file).exists() for file in files)), base)


def _processor_template(name: str) -> str | None:
    """Some multimodal checkpoints keep their chat template where only their processor looks."""
    path = cached_file(
        name,
        "chat_template.json",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return str(json.loads(Path(path).read_bytes())["chat_template"]) if path else None


def load_context_length(name: str) -> int | None:
    """The longest sequence that the model declares it can take, read without its weights."""
    length: int | None = getattr(load_config(name).get_text_config(), "max_position_embeddings", None)
    return length


def load_skeleton(name: str, auto_class: Any = None) -> Any:
    """The module with its configs, but without memory for its weights."""
    config = load_config(name)
    auto_class = auto_class or multimodal.auto_class(config)
    if mxfp4.is_packed(config):
        del config.quantization_config
    # Not `torch.device("meta")`, which would also take the values of buffers such as rotary frequencies.
    with reading(name), register_module_parameter_registration_hook(_without_memory):  # type: ignore[arg-type]
        module = auto_class.from_config(config, dtype=torch.float32)
    module.generation_config = load_generation_config(name)
    return module


def _without_memory(_: torch.nn.Module, __: str, weight: Parameter) -> Parameter:
    return weight if weight.is_meta else Parameter(weight.to("meta"), weight.requires_grad)


def load_config(name: str) -> Any:
    base = lora.lineage(name)[0]
    with reading(base):
        return AutoConfig.from_pretrained(base, trust_remote_code=False)


def load_generation_config(name: str) -> Any:
    with reading(name):
        try:
            return GenerationConfig.from_pretrained(_nearest_with(name, "generation_config.json"))
        except OSError:
            return GenerationConfig.from_model_config(load_config(name))


def fetch_weights(name: str) -> Path:
    """The folder with the model's safetensors files, which are downloaded if need be."""
    with reading(name):
        return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["model*.safetensors*"]))


def load_module(name: str, dtype: torch.dtype) -> Any:
    """An adapter's folder gives its base model, with the adapter merged in."""
    base, *adapters = lora.lineage(name)
    if not adapters:
        return load_whole(name, dtype)
    module = load_whole(base, torch.float32)
    for folder in adapters:
        with reading(folder):
            module = lora.merged(lora.saved_adapter(module, folder))
    module.generation_config = load_generation_config(name)
    # Not `module.to`, which would also round buffers such as a router's bias, and leave the config as it is.
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    _set_dtype(module.config, dtype)
    return module


def load_whole(name: str, dtype: torch.dtype, auto_class: Any = None) -> Any:
    config = load_config(name)
    auto_class = auto_class or multimodal.auto_class(config)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
    if mxfp4.is_packed(config):
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    with reading(name), _without_progress_bars():
        module, found = auto_class.from_pretrained(name, **options)
    missing = sorted(found["missing_keys"])
    if missing:
        lack = f"it lacks {len(missing)} weights, such as {missing[0]}, which a {type(module).__name__} needs"
        raise ConfigError(f"cannot load the model {name!r}: {lack}")
    return module


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for key in config.sub_configs:
        part = getattr(config, key, None)
        if part is not None:
            _set_dtype(part, dtype)


def load_policy(settings: ModelSettings, name: str, *, trainable: bool) -> Policy:
    """Load the weights called `name`, which is the configured model or one of its checkpoints."""
    device = pick_device(settings)
    if not is_gpu(device):
        share_cores()
    module = load_module(settings.model_name if settings.lora else name, torch.float32)
    if trainable and getattr(module, "peft_config", None):
        raise ConfigError(f"{name} holds both whole weights and an adapter; give each a folder of its own")
    adapter = add_adapter(module, settings, name)
    dtype = getattr(torch, precision_of(settings, device))
    # The trial of a prefix tree is sharper in float32, so weights are rounded after it if there is room.
    fits_in_float32 = not is_gpu(device) or 4 * module.num_parameters() < less_margin(free_bytes(device))
    # Copy, because weights that stay mapped to their file would keep a deleted checkpoint on the disk, and sit at
    # other alignments than converted ones, which changes rounding.
    for parameter in module.parameters():
        needs_float32 = fits_in_float32 or (trainable and parameter.requires_grad)
        parameter.data = parameter.data.to(device, torch.float32 if needs_float32 else dtype, copy=True)
    network = Network(module.to(device), share=settings.share_prefixes)
    if trainable:
        set_up_replay(network, settings)
    return Policy(network, dtype, trainable=trainable, adapter=adapter)


def set_up_replay(network: Network, settings: ModelSettings) -> None:
    """Give the network its `routers`, if it has any and the settings allow router replay."""
    enabled, kind = settings.router_replay.enabled, type(network.module).__name__.removeprefix("FSDP")
    experts = experts_of(network.module)
    if enabled and experts is None:
        raise ConfigError.at("policy.router_replay.enabled", f"has no effect on {kind}, which has no experts")
    if enabled is False or experts is None:
        return
    try:
        network.routers = find_routers(network.module, experts, partial(network.on_chain, network.trial_ids))
    except CannotReplay as reason:
        if enabled:
            raise ConfigError.at("policy.router_replay.enabled", f"{kind} does not allow it: {reason}") from reason
        logger.warning("%s does not allow router replay: %s. The learner chooses its own experts.", kind, reason)


def add_adapter(module: Any, settings: ModelSettings, name: str) -> Any:
    """With LoRA, the adapter in the checkpoint `name`, or a new one if that is the configured model."""
    if settings.lora is None:
        return None
    if name == settings.model_name:
        return lora.new_adapter(module, settings.lora, name)
    with reading(name):
        return lora.saved_adapter(module, name)


def declared_end_ids(module: Any, tokenizer: Any) -> frozenset[int]:
    """Every token that the model, its generation config or its tokenizer names as an end."""
    return _end_ids(module.generation_config, module.config, tokenizer)


def load_end_ids(name: str, tokenizer: Any) -> frozenset[int]:
    """As `declared_end_ids`, from the configs alone."""
    return _end_ids(load_generation_config(name), load_config(name), tokenizer)


def own_end_ids(generation: Any) -> list[int]:
    """A generation config's end tokens, without those that a run has added."""
    return as_id_list(getattr(generation, DECLARED_ENDS, generation.eos_token_id))


def _end_ids(generation: Any, config: Any, tokenizer: Any) -> frozenset[int]:
    ids = set(own_end_ids(generation))
    for owner in (config.get_text_config(), tokenizer):
        ids.update(as_id_list(getattr(owner, "eos_token_id", None)))
    return frozenset(ids)


def as_id_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else list(token_ids or ())


def save_configs(module: Any, folder: Path, dtype: torch.dtype) -> None:
    """Write the configs that `save_pretrained` would put beside weights of this dtype."""
    config = deepcopy(module.config)
    config.architectures = [type(module).__name__.removeprefix("FSDP")]
    _set_dtype(config, dtype)
    config.save_pretrained(folder)
    module.generation_config.to_json_file(folder / "generation_config.json")


def write_weights(policy: Policy, folder: Path) -> None:
    """Write the model or its adapter, in the compute dtype."""
    if policy.adapter is None:
        save_module(policy.network.module, folder)
    else:
        lora.save_adapter(policy.adapter, folder)


def save_module(module: Any, folder: Path) -> None:
    # Transformers loads generation configs that it refuses to save, such as a temperature without `do_sample`.
    generation = module.generation_config
    module.generation_config = GenerationConfig()
    try:
        with _without_progress_bars():
            module.save_pretrained(folder)
    finally:
        module.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Whatever the libraries raise about the files of the model `name` becomes a `ConfigError`."""
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise ConfigError(f"cannot load the model {name!r}: {' '.join(str(error).split())}") from error


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers.logging.enable_progress_bar()
