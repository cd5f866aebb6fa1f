"""The policy's learner and engine, fitted to the GPUs' memory, and a chat model on them for each environment."""

import logging
from contextlib import AsyncExitStack
from typing import Any

from ramet.engines.barrier import BatchBarrier
from ramet.engines.base import Engine
from ramet.engines.build import EngineSpec, TrainedWeights, open_engine
from ramet.engines.idle import IdleEngine
from ramet.engines.token_model import TokenModel
from ramet.errors import ConfigError
from ramet.learner.base import LearnerJob
from ramet.learner.build import Learning, open_learner
from ramet.model.companions import Companions
from ramet.model.loading import load_skeleton
from ramet.runs.checkpoints import Checkpoint
from ramet.session.formats import Formats, open_formats, open_tokenizer
from ramet.session.memory import plan_sampling, plan_training
from ramet.session.memory.plan import MemoryPlan
from ramet.session.run import Run
from ramet.session.session import PolicyModels, Session

logger = logging.getLogger(__name__)


async def open_trainable_policy(
    run: Run, resumed: Checkpoint | None, steps: int, *, ordered: bool
) -> tuple[Learning, Engine, PolicyModels]:
    session, config, policy = run.session, run.session.config, run.session.config.policy
    weights, generation = str(resumed.model_dir) if resumed else policy.model_name, policy.generation
    tokenizer = open_tokenizer(policy.tokenizer, weights)
    formats, plan = open_formats(session, tokenizer, weights), _announced(plan_training(session, weights))
    stop_ids = set(generation.stop_token_ids or ()).union(*(chat.end_ids for chat, _ in formats.values()))
    job = LearnerJob(
        model=policy,
        learner=policy,
        loss=config.loss,
        sampling=generation.training,
        companions=Companions.of(weights, tokenizer).stopping_at(stop_ids, generation.stop_strings),
        total_steps=steps,
        run_dir=run.folder.path,
        checkpoint=resumed.path if resumed else None,
        rollout_tokens=plan.rollout_tokens,
        reserved_bytes=plan.beside_learner,
    )
    learning = await open_learner(job, plan.activations, config.cluster, run.torchrun, run.stack)
    if config.is_sft:
        idle = IdleEngine()
        return learning, idle, _models(session, idle, learning.module, tokenizer, formats, ordered=False)
    shared, staleness = learning.policy if config.shares_weights else None, config.grpo.max_trajectory_age_steps
    trained = TrainedWeights(learning.source, learning.sender, shared, learning.module, learning.precision, staleness)
    engine, module = await open_engine(_spec(session, weights, tokenizer, formats, plan, trained), run.stack)
    return learning, engine, _models(session, engine, module, tokenizer, formats, ordered=ordered)


async def open_frozen_policy(session: Session, weights: str, stack: AsyncExitStack, *, ordered: bool) -> PolicyModels:
    """`weights` are a whole model, or an adapter that is merged as it loads."""
    tokenizer = open_tokenizer(session.config.policy.tokenizer, weights)
    formats = open_formats(session, tokenizer, weights)
    if session.config.is_sft:
        return _models(session, IdleEngine(), load_skeleton(weights), tokenizer, formats, ordered=False)
    plan = _announced(plan_sampling(session, weights))
    engine, module = await open_engine(_spec(session, weights, tokenizer, formats, plan, None), stack)
    return _models(session, engine, module, tokenizer, formats, ordered=ordered)


def _announced(plan: MemoryPlan) -> MemoryPlan:
    if plan.lines:
        logger.info("The plan for GPU memory:\n%s", "\n".join(plan.lines))
    return plan


def _spec(
    session: Session, weights: str, tokenizer: Any, formats: Formats, plan: MemoryPlan, trained: TrainedWeights | None
) -> EngineSpec:
    config, policy = session.config, session.config.policy
    return EngineSpec(
        model=policy,
        generation=policy.generation,
        cluster=config.cluster,
        run_dir=config.run_dir,
        weights=weights,
        tokenizer=tokenizer,
        tokenizer_name=policy.tokenizer.name,
        context_length=max(length for _, length in formats.values()),
        memory=plan.engine,
        trained=trained,
    )


def _models(
    session: Session, engine: Engine, module: Any, tokenizer: Any, formats: Formats, *, ordered: bool
) -> PolicyModels:
    policy, vocabulary = session.config.policy, module.get_input_embeddings().weight.shape[0]
    unknown = [token for token in policy.generation.stop_token_ids or () if token >= vocabulary]
    if unknown:
        raise ConfigError(f"policy.generation.stop_token_ids: {unknown} are not among the model's {vocabulary} tokens")
    barrier = BatchBarrier(engine, policy.batch_wait_s if ordered else None)
    models = {
        name: TokenModel(barrier, chat, policy.generation, length, vocabulary)
        for name, (chat, length) in formats.items()
    }
    return PolicyModels(models, tokenizer)
