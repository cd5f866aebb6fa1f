"""Builds the parts of a training run from its config, and runs them."""

import logging
import shlex
from contextlib import AsyncExitStack

from ramet.config.saved import as_runnable
from ramet.data.stream import TaskStream
from ramet.records import Outcome, RunResult
from ramet.rollout.manager import RolloutManager
from ramet.runs.checkpoints import Checkpoint, Checkpoints
from ramet.runs.setups import Setup, continued
from ramet.session.fingerprints import MODEL, setup_of
from ramet.session.hosting import host
from ramet.session.learning import check_launch
from ramet.session.local_model import TrainableModel, load_trainable_model
from ramet.session.reporting import follow_metrics
from ramet.session.resuming import part_from_the_original, restored_stream
from ramet.session.routes import is_ordered, manager_for, validation_plan
from ramet.session.run import Run
from ramet.training.collector import Collector
from ramet.training.outages import Outages
from ramet.training.time_limit import TimeLimit
from ramet.training.trainer import Trainer, planned_steps
from ramet.training.validation import Validator
from ramet.training.watchdog import Watchdog

logger = logging.getLogger(__name__)


async def train(run: Run) -> RunResult:
    config = run.inputs.config
    check_launch(run)
    checkpoints = Checkpoints(run.folder.path, config.checkpointing)
    resumed = checkpoints.latest_whole(set_aside=True)
    stream = restored_stream(run.inputs, run.folder, resumed) if resumed else run.inputs.stream()
    has_steps_left = True
    if resumed:
        checkpoints.point_adapters_at(config.policy.model_name)
        validation = resumed.state["metrics"].get("val")
        has_steps_left = not (stream.exhausted or config.grpo.stops_at(resumed.step, validation or {}))
        owes_validation = run.inputs.validation and not validation and config.grpo.validates(resumed.step, is_last=True)
        if not has_steps_left and not owes_validation:
            return _finished_before(run, resumed)
        logger.info("Resuming from %s.", resumed.path)

    trainer, watchdog, setup = await _assemble(run, stream, checkpoints, resumed)
    if resumed is None:
        run.folder.start(as_runnable(config), setup)
    else:
        trainer.restore(resumed.state)
        part_from_the_original(run.folder)
        run.folder.rewind(resumed.step, resumed.state["record_sizes"])
        if has_steps_left:
            run.folder.describe(as_runnable(config), continued(run.folder.setups() or [setup], resumed.step, setup))
    run.folder.write_tokenizer(run.inputs.tokenizer)
    commentary = follow_metrics(run, resumed.step + 1 if resumed else 0)
    try:
        async with watchdog.watching():
            await trainer.run()
        run.display.compare_answers()
    finally:
        commentary.conclude()
        result = _conclude(run, trainer)
    return result


async def open_parts(
    run: Run, resumed: Checkpoint | None, steps: int
) -> tuple[TrainableModel, RolloutManager, Watchdog]:
    """Start the environments, and load the model."""
    config, ordered = run.inputs.config, _is_ordered(run)
    weights = str(resumed.model_dir) if resumed else config.policy.model_name
    servers = await run.stack.enter_async_context(AsyncExitStack())
    await host(run.inputs, run.folder.path, servers, ordered=ordered)
    run.display.working(f"loading {weights}")
    model = await load_trainable_model(run, resumed, steps, ordered=ordered)
    manager = manager_for(run.inputs, run.stack, model.by_environment, ordered=ordered)
    # Environments stop before the engine, or their last requests would meet a dead one.
    run.stack.push_async_callback(servers.aclose)
    watchdog = Watchdog(
        run.display, config.stall_watchdog, manager.awaited, lambda: (model.learning.pulse(), model.engine.busy_seconds)
    )
    return model, manager, watchdog


def _is_ordered(run: Run) -> bool:
    return is_ordered(run.inputs.config) and not run.inputs.config.grpo.max_trajectory_age_steps


async def _assemble(
    run: Run, stream: TaskStream, checkpoints: Checkpoints, resumed: Checkpoint | None
) -> tuple[Trainer, Watchdog, Setup]:
    config, grpo = run.inputs.config, run.inputs.config.grpo
    steps = planned_steps(grpo, stream.limit)
    if steps < grpo.max_num_steps and grpo.changed("max_num_steps"):
        logger.info("The data ends after %d steps. Raise grpo.max_num_epochs, or set it to null, to go on.", steps)
    model, manager, watchdog = await open_parts(run, resumed, steps)
    plan, budget = validation_plan(run.inputs, ordered=_is_ordered(run)), config.checkpointing.budget_s
    outages = Outages(manager, watchdog)
    setup = _setup(run, resumed)
    trainer = Trainer(
        settings=grpo,
        loss=config.loss,
        collector=Collector(stream, outages, config.policy.generation.training, grpo, watchdog),
        engine=model.engine,
        learner=model.learning.learner,
        validator=Validator(plan, outages, run.folder, watchdog) if run.inputs.validation else None,
        folder=run.folder,
        checkpoints=checkpoints,
        observer=watchdog,
        time_limit=TimeLimit(None if budget is None else run.started + budget),
        fingerprints=setup.fingerprints,
    )
    return trainer, watchdog, setup


def _setup(run: Run, resumed: Checkpoint | None) -> Setup:
    """The starting model's fingerprint stays what it was when the run began."""
    setup = setup_of(run.inputs, run.inputs.config.policy.model_name)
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
