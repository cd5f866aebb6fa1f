"""Opens the parts that `ramet train` and `ramet check` share, and joins them into a trainer."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from ramet.data.stream import TaskStream
from ramet.engines.base import Engine
from ramet.errors import ConfigError
from ramet.learner.base import Learner
from ramet.learner.build import check_ranks
from ramet.rollout.manager import RolloutManager
from ramet.runs.checkpoints import Checkpoint, Checkpoints
from ramet.runs.setups import Setup
from ramet.runtime.http.server import LOOPBACK
from ramet.session.hosting import start_servers
from ramet.session.manager import build_manager, is_ordered, validation_plan
from ramet.session.policy import open_trainable_policy
from ramet.session.run import Run
from ramet.session.teachers import open_teachers
from ramet.training.collector import Collector
from ramet.training.outages import Outages
from ramet.training.teachers import Teachers
from ramet.training.time_limit import TimeLimit
from ramet.training.trainer import Trainer
from ramet.training.validation import Validator
from ramet.training.watchdog import Watchdog


@dataclass(frozen=True, slots=True)
class TrainingParts:
    learner: Learner
    engine: Engine
    tokenizer: Any
    manager: RolloutManager
    watchdog: Watchdog
    ordered: bool
    teachers: Teachers | None


def check_launch(run: Run) -> None:
    """Refuse ranks that cannot be started, before anything else is."""
    config, generation = run.session.config, run.session.config.policy.generation
    check_ranks(config.policy, config.policy.dtensor_v2_cfg, config.cluster, run.torchrun)
    if run.torchrun and run.torchrun.host != LOOPBACK and generation.colocated.enabled:
        raise ConfigError("policy.generation.colocated.enabled: on several nodes it needs Ray, not torchrun")
    if run.torchrun and config.cluster.ray_address and not generation.vllm_cfg.ray_serve:
        raise ConfigError("cluster.ray_address: has no effect, as torchrun has placed the ranks")


async def open_training(run: Run, resumed: Checkpoint | None, steps: int) -> TrainingParts:
    """Starts the environments, and loads the model."""
    session, config = run.session, run.session.config
    ordered = is_ordered(config) and not config.grpo.max_trajectory_age_steps
    servers = await run.stack.enter_async_context(AsyncExitStack())
    await start_servers(session, run.folder.path, servers, ordered=ordered)
    run.display.working(f"loading {resumed.model_dir if resumed else config.policy.model_name}")
    learning, engine, models = await open_trainable_policy(run, resumed, steps, ordered=ordered)
    manager = build_manager(session, models.by_environment, run.stack, ordered=ordered, steps=steps)
    # Environments stop before the engine, or their last requests would meet a dead one.
    run.stack.push_async_callback(servers.aclose)
    watchdog = Watchdog(
        run.display, config.stall_watchdog, manager.awaited, lambda: (learning.calls(), engine.busy_seconds)
    )
    teachers = await open_teachers(session, session.environments, manager, models.tokenizer, watchdog, run.stack)
    return TrainingParts(learning.learner, engine, models.tokenizer, manager, watchdog, ordered, teachers)


def build_trainer(
    run: Run, parts: TrainingParts, stream: TaskStream, checkpoints: Checkpoints, setup: Setup
) -> Trainer:
    config, watchdog = run.session.config, parts.watchdog
    plan, budget = validation_plan(run.session, ordered=parts.ordered), config.checkpointing.budget_s
    outages = Outages(parts.manager, watchdog)
    validator = None
    if run.session.validation:
        validator = Validator(
            plan, outages, run.folder, watchdog, teachers=parts.teachers, measure=parts.learner.measure
        )
    return Trainer(
        settings=config.grpo,
        loss=config.loss,
        collector=Collector(stream, outages, config.policy.generation.training, config.grpo, watchdog),
        engine=parts.engine,
        learner=parts.learner,
        validator=validator,
        teachers=parts.teachers,
        folder=run.folder,
        checkpoints=checkpoints,
        observer=watchdog,
        time_limit=TimeLimit(None if budget is None else run.started + budget),
        fingerprints=setup.fingerprints,
    )
