"""Copies a checkpoint's model out of its run folder."""

import tempfile
from pathlib import Path

from ramet.errors import ConfigError
from ramet.runs.checkpoints import Checkpoint, Checkpoints
from ramet.runs.folder import RunFolder
from ramet.runs.settings import CheckpointSettings
from ramet.runtime.files import naming_a_full_disk
from ramet.runtime.telemetry import switch_off_telemetry

_PRECISIONS = ("float32", "bfloat16", "float16")


def export(run_dir: Path, output: Path, which: str, precision: str, *, adapter: bool) -> tuple[int, str]:
    """Returns the step, and the reason for that step if the choice was left to Ramet."""
    switch_off_telemetry()
    if precision not in _PRECISIONS:
        raise ConfigError(f"the precision should be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    config = RunFolder(run_dir).saved_config()
    if config is None:
        raise ConfigError(f"{run_dir} is not a run folder")
    checkpoints = Checkpoints(run_dir, CheckpointSettings.model_validate(config["checkpointing"]))
    checkpoint = _choose(checkpoints, run_dir, which)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ConfigError(f"{output} exists already, and would be overwritten")

    if adapter and not (checkpoint.model_dir / "adapter_config.json").exists():
        raise ConfigError(f"{checkpoint.path} holds whole weights, and no adapter")
    if adapter and precision != "float32":
        raise ConfigError("an adapter is exported in float32")

    # Only now, as torch takes seconds to import.
    from ramet.runs.export import write_adapter, write_model

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with naming_a_full_disk(), tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as scratch:
            if adapter:
                write_adapter(checkpoint, config["policy"], Path(scratch, "model"))
            else:
                write_model(checkpoint, config["policy"], precision, Path(scratch, "model"))
            Path(scratch, "model").replace(output)
    except OSError as error:
        raise ConfigError(f"cannot write to {output}: {error.strerror}") from error
    return checkpoint.step, _why_best(checkpoints, checkpoint) if which == "best" else ""


def _choose(checkpoints: Checkpoints, run_dir: Path, which: str) -> Checkpoint:
    saved = checkpoints.all()
    if not saved:
        raise ConfigError(f"{run_dir} holds no checkpoint")
    choices = {"best": checkpoints.ranked()[0], "latest": saved[-1]} | {str(each.step): each for each in saved}
    checkpoint = choices.get(which.removeprefix("step_"))
    if checkpoint is None:
        raise ConfigError(f"{run_dir} has no checkpoint {which!r}; choose from {', '.join(choices)}")
    problem = checkpoint.damage(optimizer=False)
    if problem:
        raise ConfigError(f"{checkpoint.path} is damaged: {problem}. Name another with --checkpoint")
    return checkpoint


def _why_best(checkpoints: Checkpoints, best: Checkpoint) -> str:
    name, saved = checkpoints.metric_name(best), checkpoints.all()
    values = {each.step: checkpoints.metric(each) for each in saved}
    others = [each.step for each in saved if values[each.step] is not None and not each.is_graded_as(best)]
    if values[best.step] is None:
        return f"It is the latest checkpoint, and none has {name or 'a metric'} to rank it by."
    known = ", ".join(
        f"{value:.3g} at step {step}" for step, value in values.items() if value is not None and step not in others
    )
    reason = f"It has the best {name}: {known}."
    if others:
        reason += f" Up to step {others[-1]}, the validation rows or the code were other ones."
    if values[saved[-1].step] is None:
        reason += f" The latest, of step {saved[-1].step}, has none; --checkpoint latest takes it."
    return reason
