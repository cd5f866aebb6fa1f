"""`ramet check`: what a config will do, from its data alone and then from a few small steps."""

import logging
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from ramet.config.load import ConfigSource
from ramet.data.stream import TaskStream
from ramet.data.table import Table
from ramet.envs.builtin.forms import form_warnings
from ramet.errors import ConfigError, RunError
from ramet.records import Task
from ramet.report.display import Display
from ramet.report.text import table
from ramet.runs.checkpoints import Checkpoint, Checkpoints
from ramet.runs.folder import RunFolder
from ramet.runtime.coroutines import run_async, until_terminated
from ramet.session.inputs import Inputs
from ramet.session.resuming import restored_stream
from ramet.session.run import Run, open_folder, opened
from ramet.training.trainer import planned_steps

logger = logging.getLogger(__name__)

_KEPT_TASKS = 256


def check(source: ConfigSource, overrides: Iterable[str], *, static: bool, gpu_gib: float | None = None) -> None:
    """Nothing is written to `run_dir`."""
    if gpu_gib is not None and not static:
        raise ConfigError("--gpu-memory: needs --static, as a trial runs on the GPU that there is")
    run_async(until_terminated(_check(source, overrides, static=static, gpu_gib=gpu_gib)))


async def _check(source: ConfigSource, overrides: Iterable[str], *, static: bool, gpu_gib: float | None) -> None:
    async with opened(source, overrides, "train", quiet=False) as (inputs, display, _):
        config = inputs.config
        rows, tasks = _survey(inputs.train, config.seed)
        checkpoint, stream = _where_training_starts(inputs)
        steps = planned_steps(config.grpo, stream.limit)
        logger.info("%s", "\n".join(_plan(inputs, rows, tasks, steps)))
        if checkpoint:
            logger.info("It would resume from %s.", checkpoint.path)
        if gpu_gib is not None:
            _show_memory_plan(inputs, gpu_gib)
        if not static:
            await _try(inputs, display, tasks, steps)


def _show_memory_plan(inputs: Inputs, gpu_gib: float) -> None:
    from ramet.session.memory import plan_training

    lines = plan_training(inputs, inputs.config.policy.model_name, gpu_gib).lines
    if not lines:
        raise ConfigError("--gpu-memory: has no effect, as policy.device is cpu")
    logger.info("\nOn a GPU of %g GB:\n%s", gpu_gib, "\n".join(lines))


async def _try(inputs: Inputs, display: Display, tasks: Mapping[str, Sequence[Task]], steps: int) -> None:
    """In a temporary folder, which stays only if its logs explain a fault."""
    from ramet.commands.dry_run import DryRun

    path, keep = Path(tempfile.mkdtemp(prefix="ramet-check-")), False
    try:
        async with AsyncExitStack() as stack:
            trial = DryRun(
                Run(inputs, open_folder(path, inputs, stack), display, stack, time.monotonic()), tasks, steps
            )
            await trial.run()
        keep = trial.had_faults
    except RunError:
        keep = True
        raise
    finally:
        if keep:
            logger.info("The logs are in %s", path / "logs")
        else:
            shutil.rmtree(path)


def _where_training_starts(inputs: Inputs) -> tuple[Checkpoint | None, TaskStream]:
    """Raises what `train` would, if the run in `run_dir` cannot go on with this config."""
    config = inputs.config
    if config.run_dir is not None:
        folder = RunFolder(config.run_dir)
        folder.setups()
        if checkpoint := Checkpoints(folder.path, config.checkpointing).latest_whole(set_aside=False):
            return checkpoint, restored_stream(inputs, folder, checkpoint)
    return None, inputs.stream()


def _survey(tables: Sequence[Table], seed: int) -> tuple[Counter[str], dict[str, list[Task]]]:
    """How many rows each environment has, and a random sample of them."""
    rows: Counter[str] = Counter()
    kept: dict[str, list[Task]] = {}
    generator = random.Random(seed)
    for task in (each.task(index, "") for each in tables for index in range(len(each))):
        rows[task.env] += 1
        sample = kept.setdefault(task.env, [])
        if len(sample) < _KEPT_TASKS:
            sample.insert(generator.randint(0, len(sample)), task)
        elif (place := generator.randrange(rows[task.env])) < _KEPT_TASKS:
            sample[place] = task
    return rows, kept


def _plan(inputs: Inputs, rows: Counter[str], tasks: Mapping[str, list[Task]], steps: int) -> Iterator[str]:
    config = inputs.config
    held_out, held_tasks = _survey([each for tables in inputs.validation.values() for each in tables], config.seed)
    warnings: list[str] = []
    for name in inputs.environments:
        environment = inputs.row_checker(name)
        warnings += form_warnings(name, environment, tasks.get(name, []))
        warnings += form_warnings(f"{name} in validation", environment, held_tasks.get(name, []))
    yield "\n".join(warnings or ["The config, the environments and every row are sound."]) + "\n"
    cells = [["environment", "training rows", "validation rows", "judges"]]
    for name in inputs.settings:
        judges = [judge for judge, settings in config.judges.items() if settings.judges(name, inputs.names)]
        cells.append([name, f"{rows[name]:,}", f"{held_out[name]:,}", ", ".join(judges) or "-"])
    yield table(cells) + "\n"
    for name in (name for name in config.env.named if not rows[name] + held_out[name]):
        yield f"No row names the environment {name!r}, so it would never run."
    prompts, count = config.grpo.num_prompts_per_step, config.grpo.num_generations_per_prompt
    yield f"The run takes {steps:,} steps of {prompts} prompts, with {count} rollouts for each."
