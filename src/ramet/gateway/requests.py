"""From the body of a request to a prompt."""

from dataclasses import replace
from typing import Any

from ramet.chat import responses
from ramet.chat.messages import mapping_of, messages_of, text_of, token_limit, tools_of
from ramet.errors import BadInput
from ramet.records import Prompt, Sampling

_MAX_STOPS = 16
_MAX_STOP_LENGTH = 256
_UNSUPPORTED = {
    *("logit_bias", "presence_penalty", "frequency_penalty", "min_tokens", "min_p", "ignore_eos", "bad_words"),
    *("allowed_token_ids", "structured_outputs", "echo", "suffix", "continue_final_message", "previous_response_id"),
}


def chat_prompt(body: dict[str, Any]) -> Prompt:
    if not isinstance(body.get("messages"), list):
        raise BadInput("messages should be a list of messages")
    prompt = Prompt(
        messages_of(body["messages"], "messages"),
        tools_of(body.get("tools")),
        token_limit(body, "max_completion_tokens", "max_tokens"),
        _stop_strings(body),
        mapping_of(body.get("chat_template_kwargs"), "chat_template_kwargs"),
    )
    return _checked(prompt, body)


def completion_prompt(body: dict[str, Any]) -> Prompt:
    raw = body.get("prompt")
    if isinstance(raw, list) and len(raw) == 1 and isinstance(raw[0], str | list):
        raw = raw[0]
    if not raw or not isinstance(raw, str | list) or (isinstance(raw, list) and not isinstance(raw[0], int)):
        raise BadInput("prompt should be one text, or one list of token ids")
    raw = text_of(raw, "prompt") if isinstance(raw, str) else tuple(raw)
    return _checked(Prompt((), (), token_limit(body, "max_tokens"), _stop_strings(body), raw=raw), body)


def generate_prompt(body: dict[str, Any]) -> Prompt:
    ids = body.get("token_ids")
    ends = body.get("stop_token_ids") or []
    if not ids or not all(isinstance(each, list) and all(type(n) is int for n in each) for each in (ids, ends)):
        raise BadInput("token_ids and stop_token_ids should be lists of token ids, and the first not empty")
    if body.get("content_parts") or body.get("features"):
        raise BadInput("only text is supported")
    return replace(completion_prompt(body | {"prompt": ids}), stop_token_ids=frozenset(ends))


def response_prompt(body: dict[str, Any]) -> Prompt:
    return _checked(responses.prompt_of(body), body)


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


def _checked(prompt: Prompt, body: dict[str, Any]) -> Prompt:
    """Refuse what would have to change the distribution, or needs state that is not kept."""
    output_format = body.get("response_format") or mapping_of(body.get("text"), "text").get("format")
    refused = {
        "n": body.get("n") not in (None, 1),
        "tool_choice": body.get("tool_choice") not in (None, "auto", "none"),
        "response_format": output_format not in (None, {"type": "text"}),
        "repetition_penalty": body.get("repetition_penalty") not in (None, 1),
        "add_generation_prompt": body.get("add_generation_prompt") is False,
        "add_special_tokens": prompt.raw is not None and body.get("add_special_tokens") is False,
        **{name: bool(value) for name, value in body.items() if name in _UNSUPPORTED or name.startswith("guided_")},
    }
    used = [name for name, is_used in refused.items() if is_used]
    if used:
        raise BadInput(f"{used[0]} is not supported: each call is one free sample of the model, from the whole prompt")
    return replace(prompt, tools=()) if body.get("tool_choice") == "none" else prompt
