"""Builds the parts of a training run from its config, and runs them."""

import logging

from ramet.cli.hosting import host
from ramet.cli.local_model import is_deterministic, load_local_model
from ramet.cli.routes import manager_for, validation_plan
from ramet.cli.run import Run
from ramet.config.saved import as_saved
from ramet.config.schema import Config
from ramet.data.stream import TaskStream
from ramet.errors import ConfigError
from ramet.learner.local import LocalLearner, Objective
from ramet.loop.checkpoints import Checkpoint, Checkpoints
from ramet.loop.collector import Collector
from ramet.loop.trainer import Trainer, planned_steps
from ramet.loop.validation import Validator
from ramet.model.loading import load_policy
from ramet.records import Outcome, RunResult
from ramet.settings import flattened

logger = logging.getLogger(__name__)


async def train(run: Run) -> RunResult:
    config = run.inputs.config
    grpo = config.grpo
    checkpoints = Checkpoints(run.folder.path, config.checkpointing)
    stream = TaskStream(run.inputs.train, seed=config.seed, shuffle=config.data.shuffle, max_epochs=grpo.max_num_epochs)
    if resumed := checkpoints.latest():
        _check_changes(run, resumed)
        stream.restore(resumed.state["data"])
    steps = planned_steps(grpo, stream.limit)
    if steps < grpo.max_num_steps and grpo.changed("max_num_steps"):
        logger.info("The data ends after %d steps. Raise grpo.max_num_epochs, or set it to null, to go on.", steps)

    ordered, weights = is_deterministic(config), str(resumed.model_dir) if resumed else config.policy.model_name
    await host(run.inputs, run.folder.path, run.stack, ordered=ordered)
    run.display.working(f"loading {weights}")
    model = load_local_model(run.inputs, weights, run.stack, trainable=True, ordered=ordered)
    manager = manager_for(run.inputs, run.stack, model.by_environment, ordered=ordered)
    learner = LocalLearner(model.policy, model.tokenizer, config.policy, _objective(config), steps)
    plan = validation_plan(run.inputs, ordered=ordered)
    trainer = Trainer(
        settings=grpo,
        loss=config.loss_fn,
        collector=Collector(stream, manager, config.policy.generation.training, grpo, run.display),
        engine=model.engine,
        learner=learner,
        validator=Validator(plan, manager, run.folder, run.display) if run.inputs.validation else None,
        folder=run.folder,
        checkpoints=checkpoints,
        observer=run.display,
    )
    if resumed:
        learner.restore(resumed.path)
        trainer.restore(resumed.state)
        run.folder.resume(as_saved(config), resumed.step, resumed.state["record_sizes"])
    else:
        run.folder.start(as_saved(config))
    await trainer.run()
    return _conclude(run, trainer)


def _objective(config: Config) -> Objective:
    reference = None
    if config.loss_fn.reference_policy_kl_penalty:
        reference = load_policy(config.policy, config.policy.model_name, trainable=False).network
    return Objective(config.loss_fn, config.policy.generation.training, reference)


def _check_changes(run: Run, checkpoint: Checkpoint) -> None:
    now = dict(flattened(as_saved(run.inputs.config)))
    before = dict(flattened(run.folder.saved_config() or now))
    if (model := before["policy.model_name"]) != now["policy.model_name"]:
        raise ConfigError(
            f"policy.model_name: {run.folder.path} holds a checkpoint of {model}, and training there would resume it. "
            "Use another run_dir for another model"
        )
    logger.info("Resuming from %s.", checkpoint.path)
    for key in (key for key in now if key != "run_dir" and before.get(key, now[key]) != now[key]):
        logger.info("%s has changed from %s to %s.", key, before[key], now[key])


def _conclude(run: Run, trainer: Trainer) -> RunResult:
    run.display.compare_answers()
    outcomes = trainer.health.outcomes
    counts = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in Outcome if outcomes[outcome])
    logger.info("%d steps drew %d prompts: %s.", trainer.step, trainer.collector.stream.drawn, counts or "none")
    latest = trainer.checkpoints.latest()
    model_dir = latest.model_dir if latest and latest.step == trainer.step else None
    if model_dir:
        logger.info("The model is saved in %s", model_dir)
    elif trainer.step:
        logger.info("The model was not saved, because checkpointing.enabled is false.")
    return RunResult(run.folder.path, trainer.step, trainer.validation, model_dir)
