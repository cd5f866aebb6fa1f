"""The tokenizer, and how each environment's prompts are written and its replies read. No weight is loaded."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from jinja2 import TemplateSyntaxError

from ramet.chat.format import ChatFormat
from ramet.engines.endpoint.served_template import ServedTemplate
from ramet.errors import ConfigError
from ramet.model.loading import load_context_length, load_end_ids, load_tokenizer
from ramet.rollout.settings import TokenizerSettings
from ramet.session.session import Session

logger = logging.getLogger(__name__)

Formats: TypeAlias = dict[str, tuple[ChatFormat, int]]
"""Each environment's way to write a prompt, and its context length."""


def open_tokenizer(settings: TokenizerSettings, model_name: str) -> Any:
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


def open_formats(session: Session, tokenizer: Any, weights: str) -> Formats:
    policy, model_length = session.config.policy, load_context_length(weights)
    declared_ends = load_end_ids(weights, tokenizer)
    formats, problems = {}, []
    tried: dict[object, ChatFormat] = {}
    for name, environment in session.environments.items():
        key, settings = environment.key, environment.settings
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
            continue
        inherited = {} if settings.use_chat_template is False else policy.tokenizer.chat_template_kwargs
        variables = inherited | settings.chat_template_kwargs
        reasoning = settings.parses_reasoning(policy.generation.parse_reasoning)
        kind = templated, repr(variables), reasoning
        if kind not in tried:
            tried[kind] = ChatFormat(
                tokenizer,
                templated=templated,
                variables=variables,
                reasoning=reasoning,
                declared_ends=declared_ends,
                tools_as_text=policy.tokenizer.tools_as_text,
            )
        problems += _format_problems(session, name, tried[kind], templated=templated)
        formats[name] = tried[kind], length
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    return formats


def _format_problems(session: Session, name: str, chat: ChatFormat, *, templated: bool) -> Iterator[str]:
    environment = session.environments[name]
    for variable in chat.unread_variables():
        owner = environment.key if variable in environment.settings.chat_template_kwargs else "policy.tokenizer"
        yield f"{owner}.chat_template_kwargs.{variable}: has no effect, as no chat template reads it"
    problem = chat.problem(with_tools=session.offers_tools(name))
    if problem:
        yield f"{session.config.policy.model_name}: {problem}"
    if templated:
        for table in session.tables:
            yield from table.opening_tags.problems(name, chat.divides_turns)


def served_templates(session: Session, tokenizer_name: str) -> dict[str, ServedTemplate]:
    """For each environment of an endpoint. A template that fails its trial is left to the server."""
    settings, templates = session.config.policy.tokenizer, {}
    tokenizer = open_tokenizer(settings, tokenizer_name)
    if not tokenizer.chat_template:
        return {}
    for name, environment in session.environments.items():
        variables = settings.chat_template_kwargs | environment.settings.chat_template_kwargs
        chat = ChatFormat(tokenizer, templated=True, variables=variables)
        if chat.problem(with_tools=session.offers_tools(name)):
            logger.warning("%s: the template's replies cannot be read here, so the server must parse them.", name)
            continue
        options = {"skip_special_tokens": False, "stop_token_ids": sorted(chat.end_ids)}
        templates[name] = ServedTemplate(replace(chat.reader, takes_several_calls=True), chat.text, options)
    return templates
