"""The fields that each route takes. Any other is refused by its name, so that none is accepted and ignored."""

from collections.abc import Mapping, Set
from typing import Any

from ramet.errors import BadInput

_SET_BY_THE_RUN = {"model", "temperature", "top_p", "top_k", "seed"}
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "priority", "request_id", "cache_salt"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
"""They cannot change a reply."""
_COMMON = {*_SET_BY_THE_RUN, *_HARMLESS, "stream", "stream_options", "stop", "stop_token_ids"}
_OF_COMPLETIONS = {*_COMMON, "n", "max_tokens", "logprobs", "return_token_ids"}
_OF_CONVERSATIONS = {*_COMMON, "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"}

TEXT = {*_OF_COMPLETIONS, "prompt"}
GENERATE = {*_OF_COMPLETIONS, "token_ids", "sampling_params", "routed_experts_prompt_start"} - {"n", "stream"}
CHAT = {
    *_OF_COMPLETIONS,
    *_OF_CONVERSATIONS,
    *("messages", "max_completion_tokens", "response_format", "reasoning_effort", "verbosity"),
    "prediction",  # It only makes a reply come sooner.
}
RESPONSES = {
    *_OF_CONVERSATIONS,
    *("input", "instructions", "max_output_tokens", "text", "reasoning"),
    *("previous_response_id", "conversation", "include"),
    "max_tool_calls",  # It limits only hosted tools, which are refused.
}
RESPONSES_TEXT = {"format", "verbosity"}
RESPONSES_REASONING = {"effort", "summary", "generate_summary"}
"""The summary is always the whole reasoning."""

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens", "top_logprobs"), (0,)),
    **dict.fromkeys(("repetition_penalty", "best_of", "n"), (1,)),
    **dict.fromkeys(("echo", "ignore_eos", "background", "stream", "continue_final_message"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "return_tokens_as_token_ids"), (True,)),
    **dict.fromkeys(("logit_bias", "structured_outputs", "extra_body"), ({},)),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "context_management", "content_parts", "functions"), ([],)),
    "suffix": ("",),
    "modalities": (["text"],),
    "truncation": ("disabled",),
    "reasoning.context": ("auto",),
    "reasoning.mode": ("standard",),
}
"""Each is taken only with the value that asks for what is done anyway."""

_SAMPLING = (
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_p", "min_tokens", "ignore_eos", "best_of"),
    *("logit_bias", "bad_words", "allowed_token_ids"),
)
_REASONS = {
    **dict.fromkeys(_SAMPLING, "each call is one free sample of the model"),
    **dict.fromkeys(("modalities", "audio", "image", "content_parts", "features"), "the model knows only text"),
    "functions": "send tools in its place",
    "function_call": "send tool_choice and tool_calls in its place",
    "structured_outputs": "decoding is never constrained, but response_format shows the model a schema",
    "top_logprobs": "only the sampled tokens' log-probabilities are kept",
    "truncation": "a prompt is never cut",
}


def check_fields(body: Mapping[str, Any], taken: Set[str], prefix: str = "") -> None:
    """Null is as good as leaving a field out. `prefix` names the object, if it is not the whole request."""
    for key, value in body.items():
        name = prefix + key
        if value is not None and key not in taken and value not in _NEUTRAL.get(name, ()):
            raise refusal(name)


def refusal(name: str) -> BadInput:
    reason = _REASONS.get("structured_outputs" if name.startswith("guided_") else name, "it would have no effect")
    return BadInput(f"{name:.60} is not supported: {reason}")
