"""Low-rank adapters, through `peft`. It changes a stock module in place, so all else treats that as any other."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Parameter

from ramet.errors import ConfigError, describe
from ramet.model import multimodal
from ramet.model.settings import LoraSettings

NAME = "default"
"""What `peft` calls a model's only adapter."""

CONFIG_FILE = "adapter_config.json"
KEY_PREFIX = "base_model.model."
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
"""`peft` writes embeddings that are saved whole under these names too."""


def base_of(name: str) -> str | None:
    """The model that a folder holds an adapter for, if it holds an adapter and no whole weights."""
    folder = Path(name)
    try:
        text = (folder / CONFIG_FILE).read_bytes()
    except OSError:
        return None
    # Not by `config.json`, which some trainers put beside an adapter.
    if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        return None
    try:
        base = json.loads(text)["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"cannot read {folder / CONFIG_FILE}: {describe(error)}") from error
    if not base:
        raise ConfigError(f"{folder / CONFIG_FILE}: base_model_name_or_path should name the adapter's base model")
    return str(base)


def lineage(name: str) -> list[str]:
    """The whole model that `name` rests on, and then each adapter up to `name` itself."""
    names = [name]
    while base := base_of(names[0]):
        if base in names:
            raise ConfigError(f"{Path(base, CONFIG_FILE)}: base_model_name_or_path leads back to the adapter itself")
        names.insert(0, base)
    return names


def new_adapter(module: Any, settings: LoraSettings, base_name: str) -> Any:
    """It is always seeded alike, so that an engine with its own copy of the weights starts from the learner's."""
    excluded = [_towers_pattern(module, settings.target_modules)]
    if not settings.target_modules:
        excluded += [re.escape(name) for name in _refused_layers(module)]
    options = {
        "r": settings.dim,
        "lora_alpha": settings.alpha,
        "target_modules": settings.target_modules or "all-linear",
        "exclude_modules": "|".join(filter(None, excluded)) or None,
    }
    try:
        adapter = adapt(module, base_name, options)
    except ValueError as error:
        raise ConfigError(f"policy.lora: {' '.join(str(error).split())}") from error
    adapted = adapter.base_model.targeted_module_names
    for target in settings.target_modules or ():
        # Where experts are fused, `peft` turns their layers' names into targets among the parameters.
        is_of_experts = target not in adapter.active_peft_config.target_modules
        if not is_of_experts and not any(f".{name}".endswith(f".{target}") for name in adapted):
            raise ConfigError(f"policy.lora.target_modules: the model has no layer called {target!r}")
    return adapter


def adapt(module: Any, base_name: str, options: Mapping[str, Any]) -> Any:
    """A new adapter, with these options of `peft.LoraConfig`."""
    peft = import_peft()
    # Without a task, `peft` notes the module's own class, and `AutoPeftModel` loads that.
    task = None if multimodal.is_multimodal(module.config) else "CAUSAL_LM"
    with torch.random.fork_rng(devices=[]), _without_tying_warning():
        torch.default_generator.manual_seed(0)
        adapter = peft.get_peft_model(module, peft.LoraConfig(task_type=task, **options))
    adapter.active_peft_config.base_model_name_or_path = base_name
    return adapter


def saved_adapter(module: Any, folder: str) -> Any:
    """Unlike `PeftModel.from_pretrained`, it refuses weights that it cannot place, and layers that get none."""
    peft = import_peft()
    config = peft.PeftConfig.from_pretrained(folder)
    if config.is_prompt_learning:
        raise ValueError(f"its {config.peft_type.value} adapter adds tokens to the prompt, and changes no weights")
    config.inference_mode = False
    weights = _for_whole_model(module, config, peft.load_peft_weights(folder, device="cpu"))
    _resize_vocabulary(module, weights)
    with _without_tying_warning():
        adapter = peft.PeftModel(module, config)
    found = peft.set_peft_model_state_dict(adapter, weights)
    unknown = [name for name in found.unexpected_keys if not _SPARE_COPY.search(name)]
    if unknown:
        raise ValueError(f"its base model has no place for {len(unknown)} of its weights, such as {min(unknown)}")
    trained = {name for name, weight in adapter.named_parameters() if weight.requires_grad}
    missing = trained.intersection(found.missing_keys)
    if missing:
        raise ValueError(f"it lacks {len(missing)} weights, such as {min(missing)}")
    return adapter


def merged(adapter: Any) -> Any:
    """The stock module that computes what the adapted one does. The adapter is used up."""
    module = adapter.get_base_model()
    peft = import_peft()
    wrappers = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    if isinstance(module.get_input_embeddings(), wrappers) or isinstance(module.get_output_embeddings(), wrappers):
        _untie(module)
    return adapter.merge_and_unload().requires_grad_(True)


def name_in_base(name: str) -> str:
    """What a weight of an adapted module was called before."""
    return name.replace(".base_layer", "")


def save_adapter(adapter: Any, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
    """`weights` stand in for the adapter's own, under their names in the adapted module."""
    state = weights and {f"{KEY_PREFIX}{name}": weight for name, weight in weights.items()}
    adapter.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # An empty model card.
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    if config.get("auto_mapping"):
        # FSDP2 gives a sharded module a class of its own, which `AutoPeftModel` could not import.
        stock = next(each for each in type(adapter.get_base_model()).__mro__ if not each.__name__.startswith("FSDP"))
        config["auto_mapping"] = {"base_model_class": stock.__name__, "parent_library": stock.__module__}
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise ConfigError(f"LoRA needs Ramet's 'lora' extra ({error})") from error
    return peft


@contextmanager
def _without_tying_warning() -> Iterator[None]:
    """`peft` warns that an adapter on tied weights merges wrongly, which `merged` prevents."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        yield


def _towers_pattern(module: Any, targets: list[str] | None) -> str | None:
    """Matches the layers that text never reaches. None if no target is among them, as `peft` would then warn."""
    towers = multimodal.towers(module)
    names = [name for tower in towers for name, _ in module.get_submodule(tower).named_modules(prefix=tower)]
    endings = tuple(f".{target}" for target in targets or ())
    if not any(f".{name}".endswith(endings or "") for name in names):
        return None
    return rf"({'|'.join(map(re.escape, towers))})(\..*)?"


def _refused_layers(module: Any) -> Iterator[str]:
    """The linear layers that `peft` cannot adapt.

    Mamba's fused kernel reads its output layer's weight directly, and some routers also return their choice.
    """
    peft = import_peft()
    check = partial(peft.tuners.tuners_utils._check_lora_target_modules_mamba, peft.LoraConfig(), module)
    for name, layer in module.named_modules():
        if not isinstance(layer, Linear):
            continue
        try:
            check(name.rpartition(".")[2])
        except ValueError:
            yield name
        if type(layer) is not Linear and not isinstance(layer(layer.weight.new_zeros(1, layer.in_features)), Tensor):
            yield name


def _for_whole_model(module: Any, config: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An adapter that was trained on a multimodal checkpoint's text model alone has that model's names."""
    renamed = {
        KEY_PREFIX + multimodal.name_in_whole(module, key.removeprefix(KEY_PREFIX)): weight
        for key, weight in weights.items()
    }
    if renamed.keys() == weights.keys():
        return renamed
    config.task_type = None
    if not isinstance(config.target_modules, str):
        config.target_modules = {multimodal.name_in_whole(module, name) for name in config.target_modules or ()}
        config.exclude_modules = config.exclude_modules or _towers_pattern(module, list(config.target_modules))
    return renamed


def _resize_vocabulary(module: Any, weights: Mapping[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds the longer embeddings."""
    embeddings = module.get_input_embeddings()
    key = f"{KEY_PREFIX}{multimodal.name_of(module, embeddings)}.weight"
    for name, weight in weights.items():
        if name_in_base(name).replace(".token_adapter", "") == key and len(weight) != len(embeddings.weight):
            module.resize_token_embeddings(len(weight), mean_resizing=False)


def _untie(module: Any) -> None:
    """An adapter on the head leaves tied embeddings as they are, and the reverse. Merging must do so too."""
    shared = {id(weight) for weight in module.get_input_embeddings().parameters()}
    head = module.get_output_embeddings()
    for layer in head.modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight is not None and id(weight) in shared:
            layer.weight = Parameter(weight.detach().clone())
    module.all_tied_weights_keys.pop(f"{multimodal.name_of(module, head)}.weight", None)
    module.config.tie_word_embeddings = False
    module.config.get_text_config().tie_word_embeddings = False
