"""Opens the local engine: on the learner's weights, on a copy of them, or on a frozen model."""

import logging
from contextlib import AsyncExitStack, closing
from functools import partial
from typing import Any

from ramet.chat.format import ChatFormat
from ramet.engines.barrier import BatchBarrier
from ramet.engines.base import ChatModel, Engine
from ramet.engines.build import EngineSpec
from ramet.engines.local.copy import SeparateEngine
from ramet.engines.local.engine import LocalEngine
from ramet.engines.local.process import EngineProcess
from ramet.engines.settings import GenerationSettings
from ramet.engines.token_model import TokenModel
from ramet.model.devices import GIB, is_gpu
from ramet.model.loading import (
    declared_end_ids,
    load_context_length,
    load_end_ids,
    load_policy,
    load_tokenizer,
    set_up_replay,
)
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings

logger = logging.getLogger(__name__)

JUDGE_MEMORY = 2 * GIB
"""For its engine, beside its weights."""
ASSUMED_CONTEXT = 8192


async def open_engine(spec: EngineSpec, stack: AsyncExitStack) -> tuple[Engine, Any]:
    generation, trained = spec.generation, spec.trained
    model = spec.model.model_copy(update={"device": generation.device or spec.model.device})
    on_policy = partial(_engine_on, generation, spec.tokenizer, spec.context_length, spec.memory)
    if trained is None:
        policy = load_policy(model.model_copy(update={"lora": None}), spec.weights, trainable=False)
        stack.callback(policy.close)
        logger.info("Loaded %s: %s.", spec.weights, policy.summary)
        return on_policy(policy), policy.network.module
    if trained.shared:
        return on_policy(trained.shared), trained.module
    on_copy = partial(_on_copy, on_policy, model.model_copy(update={"precision": trained.precision}), spec.weights)
    if generation.own_process:
        process = await stack.enter_async_context(EngineProcess.running(on_copy))
        return SeparateEngine(process, trained.sender), trained.module
    return SeparateEngine(stack.enter_context(closing(on_copy())), trained.sender), trained.module


def _engine_on(
    settings: GenerationSettings, tokenizer: Any, length: int, memory: int | None, policy: Policy
) -> LocalEngine:
    end_ids = declared_end_ids(policy.network.module, tokenizer)
    return LocalEngine(policy, settings, context_length=length, end_ids=end_ids, decode=tokenizer.decode, memory=memory)


def _on_copy(on_policy: "partial[LocalEngine]", model: ModelSettings, weights: str) -> LocalEngine:
    policy = load_policy(model, weights, trainable=False)
    set_up_replay(policy.network, model)
    return on_policy(policy)


def load_chat_model(name: str, device: str, stack: AsyncExitStack) -> ChatModel:
    """A frozen model with default settings, as a judge uses it."""
    tokenizer, length = load_tokenizer(name), load_context_length(name) or ASSUMED_CONTEXT
    policy = load_policy(ModelSettings(model_name=name, device=device), name, trainable=False)
    stack.callback(policy.close)
    logger.info("Loaded the judge %s on %s.", name, policy.network.device)
    chat = ChatFormat(tokenizer, templated=bool(tokenizer.chat_template), declared_ends=load_end_ids(name, tokenizer))
    settings, memory = GenerationSettings(), JUDGE_MEMORY if is_gpu(policy.network.device) else None
    engine = _engine_on(settings, tokenizer, length, memory, policy)
    return TokenModel(BatchBarrier(engine, None), chat, settings, length, len(tokenizer))
