"""Opens the local engine: on the learner's weights, on a copy of them, or on a frozen model."""

import logging
from contextlib import AsyncExitStack, closing
from functools import partial
from typing import Any

from ramet.engines.base import Engine
from ramet.engines.build import EngineSpec
from ramet.engines.local.copy import SeparateEngine
from ramet.engines.local.engine import LocalEngine
from ramet.engines.local.process import EngineProcess
from ramet.engines.settings import GenerationSettings
from ramet.model.loading import declared_end_ids, load_policy
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings

logger = logging.getLogger(__name__)


async def open_engine(spec: EngineSpec, stack: AsyncExitStack) -> tuple[Engine, Any]:
    generation, trained = spec.generation, spec.trained
    model = spec.model.model_copy(update={"device": generation.device or spec.model.device})
    on_policy = partial(engine_on, generation, spec.tokenizer, spec.context_length, spec.memory)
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


def engine_on(
    settings: GenerationSettings, tokenizer: Any, length: int, memory: int | None, policy: Policy
) -> LocalEngine:
    end_ids = declared_end_ids(policy.network.module, tokenizer)
    return LocalEngine(policy, settings, context_length=length, end_ids=end_ids, decode=tokenizer.decode, memory=memory)


def _on_copy(on_policy: "partial[LocalEngine]", model: ModelSettings, weights: str) -> LocalEngine:
    return on_policy(load_policy(model, weights, trainable=False))
