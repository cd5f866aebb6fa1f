"""The policy: its learner, its engine, and each environment's prompt format and context length."""

import logging
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ramet.config.schema import PolicySettings
from ramet.engines.base import ChatModel, Engine
from ramet.engines.local.copy import SeparateEngine, WeightReceiver
from ramet.engines.local.engine import LocalEngine
from ramet.engines.local.process import EngineProcess
from ramet.engines.settings import GenerationSettings
from ramet.engines.vllm import build as vllm
from ramet.errors import ConfigError
from ramet.model.companions import Companions
from ramet.model.devices import is_gpu
from ramet.model.loading import declared_end_ids, load_context_length, load_policy, load_skeleton, load_tokenizer
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings
from ramet.rollout.barrier import BatchBarrier
from ramet.rollout.token_model import TokenModel
from ramet.runs.checkpoints import Checkpoint
from ramet.session.formats import Formats, judge_format, open_formats, open_tokenizer
from ramet.session.inputs import Inputs
from ramet.session.learning import Learning, announce, open_learner
from ramet.session.memory import ASSUMED_CONTEXT, JUDGE_MEMORY, plan_sampling, plan_training
from ramet.session.memory.plan import MemoryPlan
from ramet.session.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class TrainableModel:
    learning: Learning
    engine: Engine
    by_environment: dict[str, ChatModel]


async def load_trainable_model(run: Run, resumed: Checkpoint | None, steps: int, *, ordered: bool) -> TrainableModel:
    """The engine shares the learner's weights, unless it has to run beside the learner or somewhere else."""
    inputs, stack, config, settings = run.inputs, run.stack, run.inputs.config, run.inputs.config.policy
    weights, generation = str(resumed.model_dir) if resumed else settings.model_name, settings.generation
    tokenizer, formats, length = _prepare(inputs, weights)
    plan = plan_training(inputs, weights)
    _announce_plan(plan)
    stop_ids = set(generation.stop_token_ids or ()).union(*(chat.end_ids for chat, _ in formats.values()))
    companions = Companions.of(weights, tokenizer).stopping_at(stop_ids, generation.stop_strings)
    learning = await open_learner(run, companions, resumed.path if resumed else None, steps, plan)
    engine: Engine
    if generation.backend == "vllm_http":
        weight_sync = vllm.open_weight_sync(config, learning.source, tokenizer, stack)
        end_ids = declared_end_ids(learning.module, tokenizer)
        engine = await vllm.open_engine(config, _served_model(settings, weights), length, end_ids, weight_sync, stack)
    elif learning.policy and config.shares_weights:
        engine = _engine(learning.policy, generation, tokenizer, length, plan.engine)
    else:
        own = {"device": generation.device or settings.device, "precision": learning.precision}
        build = partial(_engine_with_copy, settings.model_copy(update=own), weights, tokenizer, length, plan.engine)
        receiver: WeightReceiver
        if generation.own_process:
            receiver = await stack.enter_async_context(EngineProcess.running(build))
        else:
            receiver = stack.enter_context(closing(build()))
        engine = SeparateEngine(receiver, learning.original)
    return TrainableModel(learning, engine, _models(inputs, engine, learning.module, formats, ordered=ordered))


def load_frozen_model(inputs: Inputs, weights: str, stack: AsyncExitStack, *, ordered: bool) -> dict[str, ChatModel]:
    """`weights` are a whole model, or an adapter that is merged as it loads."""
    settings = inputs.config.policy
    tokenizer, formats, length = _prepare(inputs, weights)
    own = {"device": settings.generation.device or settings.device, "lora": None}
    settings = settings.model_copy(update=own)
    plan = plan_sampling(inputs, settings, weights)
    _announce_plan(plan)
    policy = load_policy(settings, weights, trainable=False)
    stack.callback(policy.close)
    announce(weights, policy)
    engine = _engine(policy, settings.generation, tokenizer, length, plan.engine)
    return _models(inputs, engine, policy.network.module, formats, ordered=ordered)


async def open_vllm_model(inputs: Inputs, weights: str, stack: AsyncExitStack) -> dict[str, ChatModel]:
    """For sampling alone, so this process loads no weights."""
    (tokenizer, formats, length), module = _prepare(inputs, weights), load_skeleton(weights)
    engine = await vllm.open_engine(inputs.config, weights, length, declared_end_ids(module, tokenizer), None, stack)
    return _models(inputs, engine, module, formats, ordered=False)


def load_judge(name: str, device: str, stack: AsyncExitStack) -> ChatModel:
    tokenizer, length = load_tokenizer(name), load_context_length(name) or ASSUMED_CONTEXT
    policy = load_policy(ModelSettings(model_name=name, device=device), name, trainable=False)
    generation = GenerationSettings()
    stack.callback(policy.close)
    logger.info("Loaded the judge %s on %s.", name, policy.network.device)
    chat = judge_format(name, tokenizer)
    engine = _engine(policy, generation, tokenizer, length, JUDGE_MEMORY if is_gpu(policy.network.device) else None)
    return TokenModel(BatchBarrier(engine, None), chat, generation, length, len(tokenizer))


def _served_model(settings: PolicySettings, weights: str) -> str:
    """What a server starts on. It is then given the present weights, so a resumed run can do without its start."""
    start = Path(settings.model_name)
    is_gone = start.is_absolute() and not any(start.glob("*.safetensors"))
    return weights if is_gone and not settings.lora else settings.model_name


def _prepare(inputs: Inputs, weights: str) -> tuple[Any, Formats, int]:
    """All that can be checked before the weights load: the tokenizer, the formats and the longest context."""
    tokenizer = inputs.tokenizer = open_tokenizer(inputs.config.policy.tokenizer, weights)
    formats = open_formats(inputs, tokenizer, weights)
    return tokenizer, formats, max(length for _, length in formats.values())


def _announce_plan(plan: MemoryPlan) -> None:
    if plan.lines:
        logger.info("The plan for GPU memory:\n%s", "\n".join(plan.lines))


def _engine(
    policy: Policy, generation: GenerationSettings, tokenizer: Any, length: int, memory: int | None
) -> LocalEngine:
    end_ids = declared_end_ids(policy.network.module, tokenizer)
    return LocalEngine(
        policy, generation, context_length=length, end_ids=end_ids, decode=tokenizer.decode, memory=memory
    )


def _engine_with_copy(
    settings: PolicySettings, weights: str, tokenizer: Any, length: int, memory: int | None
) -> LocalEngine:
    return _engine(load_policy(settings, weights, trainable=False), settings.generation, tokenizer, length, memory)


def _models(inputs: Inputs, engine: Engine, module: Any, formats: Formats, *, ordered: bool) -> dict[str, ChatModel]:
    settings, vocabulary = inputs.config.policy, module.get_input_embeddings().weight.shape[0]
    if unknown := [token for token in settings.generation.stop_token_ids or () if token >= vocabulary]:
        raise ConfigError(f"policy.generation.stop_token_ids: {unknown} are not among the model's {vocabulary} tokens")
    barrier = BatchBarrier(engine, settings.batch_wait_s if ordered else None)
    return {
        name: TokenModel(barrier, chat, settings.generation, length, vocabulary)
        for name, (chat, length) in formats.items()
    }
