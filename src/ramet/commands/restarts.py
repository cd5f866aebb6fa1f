"""Takes a run back to its last checkpoint when its learner is lost.

The weights in memory are gone then, so the data, the records and the sampler must go back too. That is what resuming
does, and so the run is simply closed and opened again.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

from ramet.config.load import ConfigSource
from ramet.errors import LearnerLost, RunError
from ramet.learner.sharded import torchrun
from ramet.records import RunResult
from ramet.runs.checkpoints import Checkpoints
from ramet.session.run import Run, running

logger = logging.getLogger(__name__)


async def train(
    source: ConfigSource, overrides: Sequence[str], launcher: torchrun.Torchrun | None, *, quiet: bool
) -> RunResult:
    run: Run | None = None
    restarts: Counter[int] = Counter()
    loss: LearnerLost | None = None
    while True:
        try:
            async with running(source, overrides, "train", quiet=quiet, after=run, torchrun=launcher) as run:
                if loss is not None:
                    logger.warning("The run goes back to its last checkpoint, because %s", loss)
                # Imported only now, so that a wrong config is reported without waiting for torch.
                from ramet.commands.train import train as train_run

                return await train_run(run)
        except RunError as error:
            # Only torchrun can start its processes again, which it does with --max-restarts.
            loss = _loss_behind(error)
            if run is None or launcher or _is_told_to_stop() or loss is None:
                raise
            config = run.session.config
            latest = Checkpoints(run.folder.path, config.checkpointing).latest()
            step = latest.step if latest else 0
            restarts[step] += 1
            if not config.checkpointing.enabled or restarts[step] > config.policy.dtensor_v2_cfg.max_restarts:
                raise


def _is_told_to_stop() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _loss_behind(error: BaseException | None) -> LearnerLost | None:
    while error is not None and not isinstance(error, LearnerLost):
        error = error.__cause__
    return error
