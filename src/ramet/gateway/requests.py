"""From the body of a request to a prompt."""

from dataclasses import replace
from typing import Any

from ramet.chat import responses
from ramet.chat.constraints import constrained
from ramet.chat.messages import mapping_of, messages_of, text_of, token_limit, tools_of
from ramet.errors import BadInput
from ramet.gateway import fields
from ramet.records import Prompt, Sampling

_MAX_STOPS = 16
_MAX_STOP_LENGTH = 256


def chat_prompt(body: dict[str, Any]) -> Prompt:
    fields.check_fields(_without_start_token_flag(body, usual=False), fields.CHAT)
    if not isinstance(body.get("messages"), list):
        raise BadInput("messages should be a list of messages")
    messages = messages_of(body["messages"], "messages")
    if any("function_call" in message for message in messages):
        raise fields.refusal("function_call")
    prompt = Prompt(messages, tools_of(body.get("tools")), token_limit(body, "max_completion_tokens", "max_tokens"))
    hints = _hints(reasoning_effort=body.get("reasoning_effort"), verbosity=body.get("verbosity"))
    return _with_options(constrained(replace(prompt, hints=hints), body), body)


def response_prompt(body: dict[str, Any]) -> Prompt:
    # Gym's requests can hold no field of vLLM's, so they carry those here.
    extra = mapping_of(mapping_of(body.get("metadata"), "metadata").get("extra_body"), "metadata.extra_body")
    body = extra | {key: value for key, value in body.items() if value is not None}
    text, reasoning = mapping_of(body.get("text"), "text"), mapping_of(body.get("reasoning"), "reasoning")
    fields.check_fields(body, fields.RESPONSES)
    fields.check_fields(text, fields.RESPONSES_TEXT, "text.")
    fields.check_fields(reasoning, fields.RESPONSES_REASONING, "reasoning.")
    hints = _hints(reasoning_effort=reasoning.get("effort"), verbosity=text.get("verbosity"))
    return _with_options(replace(responses.prompt_of(body), hints=hints), body)


def completion_prompt(body: dict[str, Any]) -> Prompt:
    fields.check_fields(_without_start_token_flag(body, usual=True), fields.TEXT)
    raw = body.get("prompt")
    if isinstance(raw, list) and len(raw) == 1 and isinstance(raw[0], str | list):
        raw = raw[0]
    if not raw or not isinstance(raw, str | list) or (isinstance(raw, list) and not isinstance(raw[0], int)):
        raise BadInput("prompt should be one text, or one list of token ids")
    raw = text_of(raw, "prompt") if isinstance(raw, str) else tuple(raw)
    return _with_options(Prompt((), (), token_limit(body, "max_tokens"), raw=raw), body)


def generate_prompt(body: dict[str, Any]) -> Prompt:
    fields.check_fields(body, fields.GENERATE)
    ids = _token_ids(body, "token_ids")
    if not ids:
        raise BadInput("token_ids should not be empty")
    return _with_options(Prompt((), (), token_limit(body, "max_tokens"), raw=ids), body)


def sampling_of(body: dict[str, Any], default: Sampling) -> Sampling:
    """For a call that is not part of a rollout, and so may choose its own sampling parameters."""
    temperature = default.temperature if body.get("temperature") is None else body["temperature"]
    top_p = default.top_p if body.get("top_p") is None else body["top_p"]
    if not (type(temperature) in (int, float) and (temperature == 0 or 1e-3 <= temperature <= 100)):
        raise BadInput(f"temperature should be 0, or from 0.001 to 100, not {temperature!r:.60}")
    if not (type(top_p) in (int, float) and 0 < top_p <= 1):
        raise BadInput(f"top_p should be above 0 and at most 1, not {top_p!r:.60}")
    return Sampling(temperature, top_p, default.top_k)


def _stop_strings(body: dict[str, Any]) -> tuple[str, ...]:
    given = body.get("stop") or []
    stops = [given] if isinstance(given, str) else given
    fits = isinstance(stops, list) and len(stops) <= _MAX_STOPS
    if not fits or not all(isinstance(stop, str) and 0 < len(stop) <= _MAX_STOP_LENGTH for stop in stops):
        raise BadInput(f"stop should be up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters")
    return tuple(text_of(stop, "stop") for stop in stops)


def _token_ids(body: dict[str, Any], key: str) -> tuple[int, ...]:
    ids = body.get(key) or []
    if not isinstance(ids, list) or not all(type(token) is int for token in ids):
        raise BadInput(f"{key} should be a list of token ids")
    return tuple(ids)


def _hints(**given: Any) -> dict[str, str]:
    return {name: text_of(value, name) for name, value in given.items() if value is not None}


def _without_start_token_flag(body: dict[str, Any], *, usual: bool) -> dict[str, Any]:
    """vLLM's `add_special_tokens` passes with the route's usual value, as a prompt gets exactly one start token."""
    return body | {"add_special_tokens": None} if body.get("add_special_tokens") is usual else body


def _with_options(prompt: Prompt, body: dict[str, Any]) -> Prompt:
    """With the fields that several routes have."""
    for tool in body["tools"] if isinstance(body.get("tools"), list) else ():
        if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
            raise BadInput(f"each tool should be a function, but one has the type {tool['type']!r:.60}")
    return replace(
        prompt,
        stop_strings=_stop_strings(body),
        stop_token_ids=frozenset(_token_ids(body, "stop_token_ids")),
        variables={**mapping_of(body.get("chat_template_kwargs"), "chat_template_kwargs"), **prompt.variables},
    )
