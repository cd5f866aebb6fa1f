"""The policy in this process: its weights, its engine, and each environment's prompt format and context length."""

import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateSyntaxError

from ramet.cli.inputs import Inputs
from ramet.config.schema import Config
from ramet.engines.base import ChatModel
from ramet.engines.local.engine import LocalEngine
from ramet.engines.settings import GenerationSettings
from ramet.errors import ConfigError
from ramet.model.loading import declared_end_ids, load_context_length, load_policy, load_tokenizer, pick_device
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings
from ramet.rollout.chat import ChatFormat
from ramet.rollout.gate import Gate
from ramet.rollout.settings import TokenizerSettings
from ramet.rollout.token_model import TokenModel

logger = logging.getLogger(__name__)

_ASSUMED_CONTEXT = 8192


@dataclass(frozen=True, slots=True)
class LocalModel:
    policy: Policy
    tokenizer: Any
    engine: LocalEngine
    by_environment: dict[str, ChatModel]


def is_deterministic(config: Config) -> bool:
    return pick_device(config.policy).type == "cpu" if config.deterministic is None else config.deterministic


def load_local_model(
    inputs: Inputs, weights: str, stack: AsyncExitStack, *, trainable: bool, ordered: bool
) -> LocalModel:
    """All that can be checked without the weights is checked before they load."""
    settings = inputs.config.policy
    tokenizer = _open_tokenizer(settings.tokenizer, weights)
    formats = _formats(inputs, tokenizer, load_context_length(weights))
    policy = load_policy(settings, weights, trainable=trainable)
    stack.callback(policy.close)
    module = policy.network.module
    vocabulary = module.get_input_embeddings().weight.shape[0]
    if unknown := [token for token in settings.generation.stop_token_ids or () if token >= vocabulary]:
        raise ConfigError(f"policy.generation.stop_token_ids: {unknown} are not among the model's {vocabulary} tokens")
    engine = LocalEngine(
        policy,
        settings.generation,
        context_length=max(length for _, length in formats.values()),
        end_ids=declared_end_ids(module, tokenizer),
        decode=tokenizer.decode,
    )
    gate = Gate(engine, settings.batch_wait_s if ordered else None)
    precision, millions = str(module.dtype).removeprefix("torch."), module.num_parameters() / 1e6
    logger.info("Loaded %s: %.1fM parameters, %s on %s.", weights, millions, precision, policy.network.device)
    models: dict[str, ChatModel] = {
        name: TokenModel(gate, chat, settings.generation, length, vocabulary)
        for name, (chat, length) in formats.items()
    }
    return LocalModel(policy, tokenizer, engine, models)


def load_judge(name: str, device: str, stack: AsyncExitStack) -> ChatModel:
    tokenizer, length = load_tokenizer(name), load_context_length(name) or _ASSUMED_CONTEXT
    policy = load_policy(ModelSettings(model_name=name, device=device), name, trainable=False)
    stack.callback(policy.close)
    module, generation = policy.network.module, GenerationSettings()
    end_ids = declared_end_ids(module, tokenizer)
    engine = LocalEngine(policy, generation, context_length=length, end_ids=end_ids, decode=tokenizer.decode)
    logger.info("Loaded the judge %s on %s.", name, policy.network.device)
    chat = ChatFormat(tokenizer, templated=bool(tokenizer.chat_template))
    return TokenModel(Gate(engine, None), chat, generation, length, len(tokenizer))


def _open_tokenizer(settings: TokenizerSettings, model_name: str) -> Any:
    tokenizer = load_tokenizer(settings.name or model_name)
    if settings.chat_template is not None:
        try:
            tokenizer.chat_template = settings.chat_template.read_text(encoding="utf-8-sig")
            tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        except (TemplateSyntaxError, UnicodeDecodeError) as error:
            raise ConfigError(f"policy.tokenizer.chat_template: {settings.chat_template}: {error}") from error
        except Exception:  # A template may refuse this conversation and still take the real ones.
            logger.debug("The chat template refused a trial conversation.", exc_info=True)
    elif not tokenizer.chat_template and settings.use_chat_template is None:
        logger.info("The tokenizer has no chat template, so prompts are plain text.")
    return tokenizer


def _formats(inputs: Inputs, tokenizer: Any, model_length: int | None) -> dict[str, tuple[ChatFormat, int]]:
    policy = inputs.config.policy
    formats, problems = {}, []
    for name, settings in inputs.settings.items():
        key = inputs.key_of(name)
        length = settings.max_total_sequence_length or policy.max_total_sequence_length or model_length or 0
        length_key = f"{key if settings.max_total_sequence_length else 'policy'}.max_total_sequence_length"
        if not length:
            problems.append(f"{length_key}: is required, because the model declares no context length")
        elif length > (model_length or length):
            problems.append(f"{length_key}: is {length}, but the model's context holds {model_length} tokens")

        choices = (settings.use_chat_template, policy.tokenizer.use_chat_template, bool(tokenizer.chat_template))
        templated = next(choice for choice in choices if choice is not None)
        if templated and not tokenizer.chat_template:
            owner = key if settings.use_chat_template else "policy.tokenizer"
            problems.append(f"{owner}.use_chat_template: the tokenizer has none; set policy.tokenizer.chat_template")
        inherited = {} if settings.use_chat_template is False else policy.tokenizer.chat_template_kwargs
        variables = inherited | settings.chat_template_kwargs
        chat = ChatFormat(
            tokenizer, templated=templated, variables=variables, reasoning=policy.generation.parse_reasoning
        )
        for variable in chat.unread_variables():
            owner = key if variable in settings.chat_template_kwargs else "policy.tokenizer"
            problems.append(f"{owner}.chat_template_kwargs.{variable}: has no effect, as no chat template reads it")
        formats[name] = chat, length
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    return formats
