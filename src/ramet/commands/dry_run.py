"""Builds the parts of `ramet check`'s dry run, runs it, and prints its report."""

import logging
from collections.abc import Mapping, Sequence

from ramet.config.saved import as_saved
from ramet.engines.local.copy import SeparateEngine
from ramet.engines.local.engine import LocalEngine
from ramet.records import Task
from ramet.report.preview import preview
from ramet.session.run import Run
from ramet.session.training import check_launch, open_training
from ramet.training.dry_run import DryRun

logger = logging.getLogger(__name__)


async def try_steps(run: Run, tasks: Mapping[str, Sequence[Task]], steps: int) -> bool:
    """Whether any rollout had an error. Raises `RunError`, after the report, if the real run would fail."""
    config = run.session.config
    check_launch(run)
    parts = await open_training(run, None, steps)
    dry_run = DryRun(
        tasks=tasks,
        settings=config.grpo,
        loss=config.loss,
        sampling=config.policy.generation.training,
        manager=parts.manager,
        engine=parts.engine,
        learner=parts.learner,
        observer=parts.watchdog,
        teachers=parts.teachers,
    )
    async with parts.watchdog.watching():
        await dry_run.run()
    engine = parts.engine.receiver if isinstance(parts.engine, SeparateEngine) else parts.engine
    cache = (engine.limits.cache_tokens, engine.bytes_per_token) if isinstance(engine, LocalEngine) else (0, 0)
    logger.info("%s", "\n".join(preview(dry_run, as_saved(config), steps, *cache)))
    dry_run.check()
    return any(group.record.first_error for group in dry_run.groups())
