"""`ramet check`: what a config will do, from its data alone and then from a few small steps."""

import logging
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from ramet.cli.inputs import Inputs
from ramet.cli.run import Run, open_folder, opened
from ramet.config.load import ConfigSource
from ramet.data.stream import TaskStream
from ramet.data.table import Table
from ramet.loop.checkpoints import Checkpoints
from ramet.loop.run_folder import RunFolder
from ramet.loop.trainer import planned_steps
from ramet.records import Task
from ramet.report.text import table

logger = logging.getLogger(__name__)

_KEPT_TASKS = 256


async def check(source: ConfigSource, overrides: Iterable[str], *, static: bool) -> None:
    """Nothing is written to `run_dir`. The trial has a temporary folder, which stays for its logs if it fails."""
    async with opened(source, overrides, "train", quiet=False) as (inputs, display, _):
        config = inputs.config
        rows, tasks = _survey(inputs.train, config.seed)
        stream = TaskStream(inputs.train, seed=config.seed, shuffle=False, max_epochs=config.grpo.max_num_epochs)
        steps = planned_steps(config.grpo, stream.limit)
        logger.info("%s", "\n".join(_plan(inputs, rows, steps)))
        if static:
            return
        from ramet.cli.trial import Trial

        path = Path(tempfile.mkdtemp(prefix="ramet-check-"))
        async with AsyncExitStack() as own:
            run = Run(inputs, open_folder(path, inputs, own), display, own, time.monotonic())
            await Trial(run, tasks, steps).run()
        shutil.rmtree(path)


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


def _plan(inputs: Inputs, rows: Counter[str], steps: int) -> Iterator[str]:
    config = inputs.config
    held_out, _ = _survey([each for tables in inputs.validation.values() for each in tables], config.seed)
    yield "The config, the environments and every row are sound.\n"
    cells = [["environment", "training rows", "validation rows", "judges"]]
    for name in inputs.settings:
        judges = [judge for judge, settings in config.judges.items() if settings.judges(name, inputs.names)]
        cells.append([name, f"{rows[name]:,}", f"{held_out[name]:,}", ", ".join(judges) or "-"])
    yield table(cells) + "\n"
    for name in (name for name in config.env.named if not rows[name] + held_out[name]):
        yield f"No row names the environment {name!r}, so it would never run."
    prompts, count = config.grpo.num_prompts_per_step, config.grpo.num_generations_per_prompt
    yield f"The run takes {steps:,} steps of {prompts} prompts, with {count} rollouts for each."
    saved = config.run_dir and RunFolder(config.run_dir).saved_config()
    if config.run_dir and saved and (checkpoint := Checkpoints(config.run_dir, config.checkpointing).latest()):
        yield f"It would resume from {checkpoint.path}."
