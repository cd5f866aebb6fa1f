"""`ramet check`: what a config will do, from its data alone and then from a few small steps."""

import logging
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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
from ramet.session.resuming import restored_stream
from ramet.session.run import Run, open_folder, opened
from ramet.session.session import Session
from ramet.training.trainer import planned_steps

logger = logging.getLogger(__name__)

_KEPT_TASKS = 256


def check(source: ConfigSource, overrides: Sequence[str], *, static: bool, gpu_gib: float | None = None) -> None:
    """Nothing is written to `run_dir`."""
    if gpu_gib is not None and not static:
        raise ConfigError("--gpu-memory: needs --static, as a dry run uses the GPU that there is")
    run_async(until_terminated(_check(source, overrides, static=static, gpu_gib=gpu_gib)))


async def _check(source: ConfigSource, overrides: Sequence[str], *, static: bool, gpu_gib: float | None) -> None:
    async with opened(source, overrides, "train", quiet=False) as (session, display, _):
        config = session.config
        rows, tasks = _survey(session.train, config.seed)
        checkpoint, stream = _where_training_starts(session)
        steps = planned_steps(config.grpo, stream.limit)
        logger.info("%s", "\n".join(_plan(session, rows, tasks, steps)))
        if checkpoint:
            logger.info("It would resume from %s.", checkpoint.path)
        if gpu_gib is not None:
            _show_memory_plan(session, gpu_gib)
        if not static:
            await _try(session, display, tasks, steps)


def _show_memory_plan(session: Session, gpu_gib: float) -> None:
    from ramet.session.memory import plan_training

    lines = plan_training(session, session.config.policy.model_name, gpu_gib).lines
    if not lines:
        raise ConfigError("--gpu-memory: has no effect, as policy.device is cpu")
    logger.info("\nOn a GPU of %g GB:\n%s", gpu_gib, "\n".join(lines))


async def _try(session: Session, display: Display, tasks: Mapping[str, Sequence[Task]], steps: int) -> None:
    """In a temporary folder, which stays only if its logs explain a fault."""
    from ramet.commands.dry_run import try_steps

    path, keep = Path(tempfile.mkdtemp(prefix="ramet-check-")), False
    try:
        async with AsyncExitStack() as stack:
            run = Run(*open_folder(path, session, stack), display, stack, time.monotonic())
            keep = await try_steps(run, tasks, steps)
    except RunError:
        keep = True
        raise
    finally:
        if keep:
            logger.info("The logs are in %s", path / "logs")
        else:
            shutil.rmtree(path)


def _where_training_starts(session: Session) -> tuple[Checkpoint | None, TaskStream]:
    """Raises what `train` would, if the run in `run_dir` cannot go on with this config."""
    config = session.config
    if config.run_dir is not None:
        folder = RunFolder(config.run_dir)
        folder.setups()
        checkpoint = Checkpoints(folder.path, config.checkpointing).latest_whole(set_aside=False)
        if checkpoint:
            return checkpoint, restored_stream(session, folder, checkpoint)
    return None, session.stream()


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
            continue
        place = generator.randrange(rows[task.env])
        if place < _KEPT_TASKS:
            sample[place] = task
    return rows, kept


def _plan(session: Session, rows: Counter[str], tasks: Mapping[str, list[Task]], steps: int) -> Iterator[str]:
    config = session.config
    held_out, held_tasks = _survey(session.validation_tables, config.seed)
    warnings: list[str] = []
    for name, environment in session.environments.items():
        warnings += form_warnings(name, environment.row_checker, tasks.get(name, []))
        warnings += form_warnings(f"{name} in validation", environment.row_checker, held_tasks.get(name, []))
    yield "\n".join(warnings or ["The config, the environments and every row are sound."]) + "\n"
    cells = [["environment", "training rows", "validation rows", "judges"]]
    for name in session.environments:
        judges = [judge for judge, settings in config.judges.items() if settings.judges(name, session.names)]
        cells.append([name, f"{rows[name]:,}", f"{held_out[name]:,}", ", ".join(judges) or "-"])
    yield table(cells) + "\n"
    for name in config.env.named:
        if not rows[name] + held_out[name]:
            yield f"No row names the environment {name!r}, so it would never run."
    prompts, count = config.grpo.num_prompts_per_step, config.grpo.num_generations_per_prompt
    each = "conversations" if config.is_sft else f"prompts, with {count} rollouts for each"
    yield f"The run takes {steps:,} steps of {prompts} {each}."
