"""From the body of a request to a prompt, by way of the Chat Completions form. Unknown fields are refused."""

from dataclasses import replace
from typing import Any

from ramet.chat.last_reply import with_last_assistant_as
from ramet.chat.messages import mapping_of, token_limit
from ramet.chat.thinking import thinking_variables
from ramet.errors import BadInput
from ramet.gateway.anthropic.blocks import conversation_of
from ramet.gateway.callers import Body
from ramet.gateway.requests import chat_prompt
from ramet.records import Prompt, Tool
from ramet.runtime.http.server import HttpError

_FIELDS = {
    *("model", "messages", "system", "max_tokens", "stop_sequences", "stream", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format", "chat_template_kwargs", "temperature", "top_p", "top_k", "seed"),
    # These are about cost and delivery, and change no reply.
    *("metadata", "cache_control", "service_tier", "speed", "inference_geo"),
}
_TOOL_FIELDS = {"type", "name", "description", "input_schema", "strict", "cache_control", "eager_input_streaming"}


def prompt_of(body: Body) -> Prompt:
    if body.get("thread"):
        # With this code, the client's tool runner goes on by sending the whole conversation.
        raise HttpError(400, "thread is not supported: send the whole conversation", "thread_unsupported_request")
    _check_fields(body, _FIELDS, "")
    output = mapping_of(body.get("output_config"), "output_config")
    _check_fields(output, {"format", "effort"}, "output_config.")
    choice = mapping_of(body.get("tool_choice"), "tool_choice")
    chat_request = {
        "messages": conversation_of(body.get("system"), body.get("messages")),
        "tools": _tools(body.get("tools") or []),
        "tool_choice": _tool_choice(choice),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "response_format": _response_format(output.get("format") or body.get("output_format")),
        "reasoning_effort": output.get("effort"),
        "max_tokens": body.get("max_tokens"),
        "stop": body.get("stop_sequences"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    prompt = _with_thinking(chat_prompt(chat_request), mapping_of(body.get("thinking"), "thinking"))
    return _with_prefill(prompt)


def _check_fields(given: Body, known: set[str], prefix: str) -> None:
    for name, value in given.items():
        if value and name not in known:
            raise BadInput(f"{prefix}{name:.60} is not supported")


def _tools(tools: Any) -> list[Tool]:
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadInput("tools should be a list of objects")
    return [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]


def _tool(tool: Body, field: str) -> Tool:
    if tool.get("type") not in (None, "custom"):
        raise BadInput(f"{field} is Anthropic's own tool {tool['type']!r:.60}, which is not supported")
    _check_fields(tool, _TOOL_FIELDS, f"{field}.")
    if not isinstance(tool.get("name"), str) or not isinstance(tool.get("input_schema"), dict):
        raise BadInput(f"{field} should have a name and an input_schema")
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _tool_choice(choice: Body) -> str | Body | None:
    if not choice:
        return None
    kind = choice.get("type")
    if kind not in ("auto", "any", "tool", "none"):
        raise BadInput(f"the type of tool_choice should be auto, any, tool or none, not {kind!r:.60}")
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    return "required" if kind == "any" else str(kind)


def _response_format(wanted: Any) -> Body | None:
    match wanted:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
    raise BadInput("output_config.format should have the type json_schema, and a schema")


def _with_thinking(prompt: Prompt, thinking: Body) -> Prompt:
    if not thinking:
        return prompt
    kind = thinking.get("type")
    if kind not in ("enabled", "adaptive", "disabled"):
        raise BadInput(f"the type of thinking should be enabled, adaptive or disabled, not {kind!r:.60}")
    _check_fields(thinking, {"type", "budget_tokens", "display"}, "thinking.")
    variables = {**prompt.variables, **thinking_variables(on=kind != "disabled")}
    budget = token_limit(thinking, "budget_tokens")
    hints = {**prompt.hints, "thinking_budget": budget} if budget else prompt.hints
    return replace(prompt, variables=variables, hints=hints, thinking=None if kind == "adaptive" else kind == "enabled")


def _with_prefill(prompt: Prompt) -> Prompt:
    last = prompt.messages[-1]
    if last.get("tool_calls"):
        raise BadInput("messages end with a tool_use block, which a user message with its tool_result should follow")
    if last["role"] == "assistant" and len(prompt.messages) == 1:
        raise BadInput("messages should start with a user message")
    return with_last_assistant_as("prefill", prompt)
