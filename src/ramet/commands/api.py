"""The commands as Python functions."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path

from ramet.commands import evaluate as evaluating
from ramet.commands import export as exporting
from ramet.commands import rescore as rescoring
from ramet.commands import restarts
from ramet.config.load import ConfigSource
from ramet.learner.sharded import torchrun
from ramet.records import RunResult
from ramet.runs.folder import RunFolder
from ramet.runtime.coroutines import run_async, until_terminated
from ramet.session.run import opened, running


def train(config: ConfigSource, overrides: Iterable[str] = (), *, quiet: bool = False) -> RunResult:
    """Train a model, or resume if `run_dir` holds a checkpoint.

    `config` is a YAML file, the name of a packaged recipe, or a mapping. `overrides` look like `"dotted.key=value"`.
    A mapping may hold functions, classes and instances where YAML names code, and rows where it names a data file.
    Raises `ConfigError` if the config or a file that it names is wrong, and `RunError` if the run fails.
    Ctrl-C, SIGTERM and SIGHUP save a checkpoint, and then raise `KeyboardInterrupt` and `SystemExit`.
    """
    with torchrun.joined() as launcher:
        result = run_async(until_terminated(restarts.train(config, _listed(overrides), launcher, quiet=quiet)))
    return _with_metrics(result)


def evaluate(config: ConfigSource, overrides: Iterable[str] = (), *, quiet: bool = False) -> RunResult:
    """Score a model on the validation data, or on the training data if there is none. Arguments are as in `train`.

    `config` may also be the folder of a training run. All its checkpoints are then scored, in `<folder>-eval`.
    """
    source, implied = evaluating.config_of(config)

    async def main() -> RunResult:
        async with running(source, [*implied, *_listed(overrides)], "eval", quiet=quiet) as run:
            return await evaluating.evaluate(run)

    return _with_metrics(run_async(until_terminated(main())))


def rescore(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    rollouts: str | PathLike[str],
    output: str | PathLike[str],
    force: bool = False,
    quiet: bool = False,
) -> int:
    """Grade saved rollouts, Ramet's or Gym's, with the config's environments, and return how many were written.

    An `output` that exists is replaced only with `force`.
    """

    async def main() -> int:
        async with opened(config, _listed(overrides), "rescore", quiet=quiet) as (session, _, stack):
            source, target = Path(rollouts).expanduser(), Path(output).expanduser()
            return await rescoring.rescore(session, source, target, stack, force=force)

    return run_async(until_terminated(main()))


def export(
    run_dir: str | PathLike[str],
    output: str | PathLike[str],
    *,
    checkpoint: str | int = "best",
    precision: str = "float32",
    adapter: bool = False,
) -> int:
    """Write a run's `"best"`, `"latest"` or numbered checkpoint to a new model folder, and return its step.

    A LoRA adapter is merged into its model, unless `adapter` asks for it alone.
    """
    source, target = Path(run_dir).expanduser(), Path(output).expanduser()
    step, _ = exporting.export(source, target, str(checkpoint), precision, adapter=adapter)
    return step


def _with_metrics(result: RunResult) -> RunResult:
    return replace(result, metrics=list(RunFolder(result.run_dir).read_metrics()))


def _listed(overrides: Iterable[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)
