"""A frozen model on the local engine with default settings, as a judge uses it."""

import logging
from contextlib import AsyncExitStack

from ramet.chat.format import ChatFormat
from ramet.engines.barrier import BatchBarrier
from ramet.engines.base import ChatModel
from ramet.engines.local.build import engine_on
from ramet.engines.settings import GenerationSettings
from ramet.engines.token_model import TokenModel
from ramet.model.devices import GIB, is_gpu
from ramet.model.loading import load_context_length, load_end_ids, load_policy, load_tokenizer
from ramet.model.settings import ModelSettings

logger = logging.getLogger(__name__)

JUDGE_MEMORY = 2 * GIB
"""For its engine, beside its weights."""
ASSUMED_CONTEXT = 8192


def load_chat_model(name: str, device: str, stack: AsyncExitStack) -> ChatModel:
    tokenizer, length = load_tokenizer(name), load_context_length(name) or ASSUMED_CONTEXT
    policy = load_policy(ModelSettings(model_name=name, device=device), name, trainable=False)
    stack.callback(policy.close)
    logger.info("Loaded the judge %s on %s.", name, policy.network.device)
    chat = ChatFormat(tokenizer, templated=bool(tokenizer.chat_template), declared_ends=load_end_ids(name, tokenizer))
    settings, memory = GenerationSettings(), JUDGE_MEMORY if is_gpu(policy.network.device) else None
    engine = engine_on(settings, tokenizer, length, memory, policy)
    return TokenModel(BatchBarrier(engine, None), chat, settings, length, len(tokenizer))
