"""`ramet train`: starts a run, or resumes it from its last checkpoint."""

import logging
import shlex

from ramet.config.saved import as_runnable
from ramet.model.fingerprints import MODEL
from ramet.records import Outcome, RunResult
from ramet.runs.checkpoints import Checkpoint, Checkpoints
from ramet.runs.setups import Setup, continued
from ramet.session.fingerprints import setup_of
from ramet.session.resuming import fork_wandb_run, restored_stream
from ramet.session.run import Run
from ramet.session.training import build_trainer, check_launch, open_training
from ramet.training.trainer import Trainer, planned_steps

logger = logging.getLogger(__name__)


async def train(run: Run) -> RunResult:
    config = run.session.config
    check_launch(run)
    checkpoints = Checkpoints(run.folder.path, config.checkpointing)
    resumed = checkpoints.latest_whole(set_aside=True)
    stream = restored_stream(run.session, run.folder, resumed) if resumed else run.session.stream()
    has_steps_left = True
    if resumed:
        checkpoints.point_adapters_at(config.policy.model_name)
        validation = resumed.state["metrics"].get("val")
        has_steps_left = not (stream.exhausted or config.grpo.stops_at(resumed.step, validation or {}))
        owes_validation = (
            run.session.validation and not validation and config.grpo.validates(resumed.step, is_last=True)
        )
        if not has_steps_left and not owes_validation:
            return _finished_before(run, resumed)
        logger.info("Resuming from %s.", resumed.path)

    steps = planned_steps(config.grpo, stream.limit)
    if steps < config.grpo.max_num_steps and config.grpo.changed("max_num_steps"):
        logger.info("The data ends after %d steps. Raise grpo.max_num_epochs, or set it to null, to go on.", steps)
    parts = await open_training(run, resumed, steps)
    setup = _setup(run, resumed)
    trainer = build_trainer(run, parts, stream, checkpoints, setup)
    if resumed is None:
        run.folder.start(as_runnable(config), setup)
    else:
        trainer.restore(resumed.state)
        fork_wandb_run(run.folder)
        run.folder.rewind(resumed.step, resumed.state["record_sizes"])
        if has_steps_left:
            run.folder.describe(as_runnable(config), continued(run.folder.setups() or [setup], resumed.step, setup))
    run.folder.write_tokenizer(parts.tokenizer)
    commentary = run.follow_metrics(resumed.step + 1 if resumed else 0)
    try:
        async with parts.watchdog.watching():
            await trainer.run()
        run.display.compare_answers()
    finally:
        commentary.conclude()
        result = _conclude(run, trainer)
    return result


def _setup(run: Run, resumed: Checkpoint | None) -> Setup:
    """The starting model's fingerprint stays what it was when the run began."""
    setup = setup_of(run.session, run.session.config.policy.model_name)
    if resumed and MODEL in resumed.state["fingerprints"]:
        setup.fingerprints[MODEL] = resumed.state["fingerprints"][MODEL]
    return setup


def _finished_before(run: Run, checkpoint: Checkpoint) -> RunResult:
    logger.info(
        "The run has finished, at step %d, and stays as it is. To go on, raise grpo.max_num_steps or "
        "grpo.max_num_epochs; to try other settings, use another run_dir.",
        checkpoint.step,
    )
    logger.info("The model is saved in %s", checkpoint.model_dir)
    return RunResult(run.folder.path, checkpoint.step, checkpoint.state["metrics"].get("val"), checkpoint.model_dir)


def _conclude(run: Run, trainer: Trainer) -> RunResult:
    if trainer.time_limit.reached:
        logger.info("The time of checkpointing.checkpoint_must_save_by is up. To go on from here: %s", run.command)
    outcomes, drawn = trainer.health.outcomes, trainer.collector.stream.drawn
    terms = " + ".join(f"{outcomes[outcome]} {outcome}" for outcome in Outcome if outcomes[outcome]) or "0"
    if outcomes.total() == drawn:
        logger.info("After %d steps the ledger adds up: %d prompts drawn = %s.", trainer.step, drawn, terms)
    else:
        logger.warning("The ledger does not add up: %d prompts were drawn, and it has %s.", drawn, terms)
    logger.info("To see the curves and the rollouts: ramet view %s", shlex.quote(str(run.folder.path)))
    latest = trainer.checkpoints.latest()
    model_dir = latest.model_dir if latest and latest.step == trainer.step else None
    if model_dir:
        logger.info("The model is saved in %s", model_dir)
    elif trainer.step and not trainer.checkpoints.settings.enabled:
        logger.info("The model was not saved, because checkpointing.enabled is false.")
    return RunResult(run.folder.path, trainer.step, trainer.validation, model_dir, not trainer.time_limit.reached)
