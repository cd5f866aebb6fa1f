"""Builds the parts of a run from its config, and runs them."""

import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from ramet.cli.inputs import Inputs
from ramet.cli.routes import build_routes, open_tokenizer
from ramet.config.saved import as_saved, flattened
from ramet.config.schema import Config
from ramet.data.stream import TaskStream
from ramet.engines.local.engine import LocalEngine
from ramet.errors import ConfigError, RunError
from ramet.learner.local import LocalLearner, Objective
from ramet.loop.checkpoints import Checkpoint, Checkpoints
from ramet.loop.collector import Collector, Sampler
from ramet.loop.run_folder import RunFolder
from ramet.loop.trainer import Trainer, planned_steps
from ramet.loop.validation import Validator
from ramet.model.loading import declared_end_ids, load_policy
from ramet.model.policy import Policy
from ramet.records import Outcome, RunResult
from ramet.report.display import Display
from ramet.rollout.gate import Gate
from ramet.rollout.manager import RolloutManager

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Run:
    """A checked config with its locked folder. `stack` closes whatever is opened for it."""

    inputs: Inputs
    folder: RunFolder
    display: Display
    stack: AsyncExitStack


@dataclass(frozen=True, slots=True)
class _Model:
    policy: Policy
    tokenizer: Any
    engine: LocalEngine
    manager: RolloutManager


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

    model = _load_model(run, str(resumed.model_dir) if resumed else config.policy.model_name, trainable=True)
    learner = LocalLearner(model.policy, model.tokenizer, config.policy, _objective(config), steps)
    sampler = Sampler(model.manager, grpo.num_generations_per_prompt, config.policy.generation.training, run.display)
    trainer = Trainer(
        settings=grpo,
        loss=config.loss_fn,
        collector=Collector(stream, sampler, grpo),
        engine=model.engine,
        learner=learner,
        validator=_validator(run, model) if run.inputs.validation else None,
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


async def evaluate(run: Run) -> RunResult:
    config = run.inputs.config
    if checkpoint := Checkpoints(run.folder.path, config.checkpointing).latest():
        raise ConfigError(
            f"run_dir: {run.folder.path} holds a training run. Give the evaluation a run_dir of its own; to evaluate "
            f"the trained model, add policy.model_name={checkpoint.model_dir}"
        )
    validator = _validator(run, _load_model(run, config.policy.model_name, trainable=False))
    run.folder.start(as_saved(config))
    metrics = await validator.run(step=0)
    if metrics["reward"] is None:
        raise RunError(f"no rollout could be scored. The first: {validator.first_error}")
    return RunResult(run.folder.path, 0, metrics, None)


def _load_model(run: Run, weights: str, *, trainable: bool) -> _Model:
    config = run.inputs.config
    run.display.working(f"loading {weights}")
    tokenizer = open_tokenizer(config.policy.tokenizer, weights)
    routes = build_routes(run.inputs, tokenizer, weights)
    policy = load_policy(config.policy, weights, trainable=trainable)
    run.stack.callback(policy.close)
    module, device = policy.network.module, policy.network.device
    vocabulary = module.get_input_embeddings().weight.shape[0]
    if unknown := [token for token in config.policy.generation.stop_token_ids or () if token >= vocabulary]:
        raise ConfigError(f"policy.generation.stop_token_ids: {unknown} are not among the model's {vocabulary} tokens")
    engine = LocalEngine(
        policy,
        config.policy.generation,
        context_length=max(route.context_length for route in routes.values()),
        end_ids=declared_end_ids(module, tokenizer),
        decode=tokenizer.decode,
    )
    deterministic = device.type == "cpu" if config.deterministic is None else config.deterministic
    gate = Gate(engine, config.policy.batch_wait_s if deterministic else None)
    precision = str(module.dtype).removeprefix("torch.")
    logger.info("Loaded %s: %.1fM parameters, %s on %s.", weights, module.num_parameters() / 1e6, precision, device)
    return _Model(policy, tokenizer, engine, RolloutManager(routes, gate, config.seed))


def _objective(config: Config) -> Objective:
    reference = None
    if config.loss_fn.reference_policy_kl_penalty:
        reference = load_policy(config.policy, config.policy.model_name, trainable=False).network
    return Objective(config.loss_fn, config.policy.generation.training, reference)


def _validator(run: Run, model: _Model) -> Validator:
    grpo, generation = run.inputs.config.grpo, run.inputs.config.policy.generation
    sampler = Sampler(model.manager, grpo.val_num_generations_per_prompt, generation.validation, run.display)
    return Validator(run.inputs.validation or {"train": run.inputs.train}, sampler, grpo, run.folder, run.display)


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
