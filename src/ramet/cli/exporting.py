"""Copies a checkpoint's model out of its run folder."""

import shutil
import tempfile
from pathlib import Path

from ramet.cli.fingerprints import MODEL, model_fingerprint
from ramet.errors import ConfigError
from ramet.loop.checkpoints import Checkpoint, Checkpoints
from ramet.loop.run_folder import RunFolder
from ramet.loop.settings import CheckpointSettings

_PRECISIONS = ("float32", "bfloat16", "float16")


def export(run_dir: Path, output: Path, which: str, precision: str, *, adapter: bool) -> Checkpoint:
    if precision not in _PRECISIONS:
        raise ConfigError(f"the precision should be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    checkpoint = _choose(run_dir, which)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"{output} exists already, and would be overwritten")

    if adapter and not (checkpoint.model_dir / "adapter_config.json").exists():
        raise ConfigError(f"{checkpoint.path} holds whole weights, and no adapter")
    if adapter and precision != "float32":
        raise ConfigError("an adapter is exported in float32")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as scratch:
            if adapter:
                shutil.copytree(checkpoint.model_dir, Path(scratch, "model"))
            else:
                _write_model(checkpoint, precision, Path(scratch, "model"))
            Path(scratch, "model").replace(output)
    except OSError as error:
        raise ConfigError(f"cannot write to {output}: {error.strerror}") from error
    return checkpoint


def _write_model(checkpoint: Checkpoint, precision: str, folder: Path) -> None:
    import torch

    from ramet.model.loading import folder_of_model, load_module, load_tokenizer, save_model
    from ramet.model.lora import base_of

    if base := base_of(str(checkpoint.model_dir)):
        now = model_fingerprint(folder_of_model(base))
        if now and now != checkpoint.state["fingerprints"].get(MODEL, now):
            raise ConfigError(f"the weights of {base} have changed since the adapter was trained on them")
    module = load_module(str(checkpoint.model_dir), getattr(torch, precision))
    if not all(parameter.isfinite().all() for parameter in module.parameters()):
        raise ConfigError(f"the weights of {checkpoint.path} do not fit {precision}")
    save_model(module, load_tokenizer(str(checkpoint.model_dir)), folder)


def _choose(run_dir: Path, which: str) -> Checkpoint:
    config = RunFolder(run_dir).saved_config()
    if config is None:
        raise ConfigError(f"{run_dir} is not a run folder")
    checkpoints = Checkpoints(run_dir, CheckpointSettings.model_validate(config["checkpointing"]))
    if not (saved := checkpoints.all()):
        raise ConfigError(f"{run_dir} holds no checkpoint")
    choices = {"best": checkpoints.ranked()[0], "latest": saved[-1]} | {str(each.step): each for each in saved}
    if (checkpoint := choices.get(which.removeprefix("step_"))) is None:
        raise ConfigError(f"{run_dir} has no checkpoint {which!r}; choose from {', '.join(choices)}")
    return checkpoint
