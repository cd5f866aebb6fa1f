"""Checks messages and tools from outside, and brings them into the one form that the rest of Ramet uses.

That is the Chat Completions form, with text as `content` and a model's reasoning as `reasoning_content`.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ramet.errors import BadInput
from ramet.ids import Ids, common_length
from ramet.records import FinishReason, Message, Tool, Turn

TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
"""Gym's names for a model call's record, which travel on its message."""

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def token_fields(turn: Turn) -> dict[str, Any]:
    values = map(tuple, (turn.prompt_ids, turn.token_ids, turn.logprobs))
    return dict(zip(TOKEN_FIELDS, values, strict=True)) if turn.token_ids else {}


def turn_of(prompt_ids: Any, token_ids: Any, logprobs: Any, reason: FinishReason) -> Turn:
    """From the token fields of another program."""
    if not all(type(token) is int and 0 <= token < 1 << 31 for token in (*prompt_ids, *token_ids)):
        raise BadInput("token ids should be whole numbers from 0 to 2**31 - 1")
    if not all(each is None or isinstance(each, float) or type(each) is int for each in logprobs):
        raise BadInput("log-probabilities should be numbers")
    return Turn(Ids(prompt_ids), Ids(token_ids), logprobs_of(logprobs), (), reason)


def logprobs_of(values: Iterable[float | None]) -> list[float]:
    """JSON has null for a number that is not finite."""
    return [math.nan if value is None else value for value in values]


def without_token_fields(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in TOKEN_FIELDS}


def num_common(first: Sequence[Message], second: Sequence[Message]) -> int:
    """How many messages both conversations start with."""
    try:
        return common_length(first, second)
    except (ValueError, RuntimeError):  # An environment has put an array or a tensor on a message.
        return 0


def tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def messages_of(value: Any, field: str) -> tuple[Message, ...]:
    """Text is one user message. A list may mix chat messages with the items of the Responses API."""
    if isinstance(value, str) and value.strip():
        return ({"role": "user", "content": text_of(value, field)},)
    if not isinstance(value, list) or not value:
        raise BadInput(f"{field} should be some text or a list of messages, not {value!r:.60}")
    messages: list[Message] = []
    for index, item in enumerate(value):
        message = _message(item, f"{field}[{index}]")
        if messages and _continues(messages[-1], item):
            calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
            content = messages[-1]["content"] + message["content"]
            messages[-1] |= message | {"content": content}
            if calls:
                messages[-1]["tool_calls"] = calls
        else:
            messages.append(message)
    return tuple(messages)


def _continues(earlier: Message, item: dict[str, Any]) -> bool:
    """Whether the item belongs to the model call before it, which gives reasoning, text and calls as separate items."""
    if earlier["role"] != "assistant" or TOKEN_FIELDS[0] in earlier:
        return False
    only_reasoning = "reasoning_content" in earlier and not earlier["content"] and "tool_calls" not in earlier
    return item.get("type") == "function_call" or (only_reasoning and item.get("role") == "assistant")


def _message(item: Any, field: str) -> Message:
    kind = (item.get("type") or "message") if isinstance(item, dict) else None
    if kind == "message":
        return _chat_message(item, field)
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": str(item.get("call_id")), "content": text_of(item.get("output"), field)}
    if kind == "function_call":
        part: Message = {"tool_calls": [_call({"id": item.get("call_id"), "function": item}, field)]}
    elif kind == "reasoning":
        part = {"reasoning_content": text_of(item.get("content") or item.get("summary") or "", field)}
    else:
        raise BadInput(f"{field} should be a message, a function call, its output or reasoning, not {item!r:.60}")
    return {"role": "assistant", "content": ""} | part | {key: item[key] for key in TOKEN_FIELDS if item.get(key)}


def _chat_message(item: dict[str, Any], field: str) -> Message:
    if not isinstance(item.get("role"), str) or item["role"] not in _ROLES:
        raise BadInput(f"{field} has the role {item.get('role')!r}, which is none of {list(_ROLES)}")
    if item.get("images"):
        raise BadInput(f"{field} has images, and the model is given only text")
    empty = item.get("content") is None and item["role"] == "assistant"
    message: Message = {"role": _ROLES[item["role"]], "content": "" if empty else text_of(item.get("content"), field)}
    # Columnar formats and the OpenAI client give every message every key, with nulls that a template would read.
    dropped = ("role", "content", "type", "id", "status", "annotations", "reasoning", "reasoning_content", "tool_calls")
    message |= {key: value for key, value in item.items() if value is not None and key not in dropped}
    reasoning = item.get("reasoning_content") or item.get("reasoning")
    if reasoning:
        message["reasoning_content"] = text_of(reasoning, field)
    if item.get("tool_calls"):
        calls = item["tool_calls"] if isinstance(item["tool_calls"], list) else [None]
        message["tool_calls"] = [_call(call, field) for call in calls]
    return message


def _call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadInput(f"each tool call of {field} should be an object with a function's name")
    arguments = function.get("arguments")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False, default=str)
    return tool_call(str(call.get("id") or ""), function["name"], text)


def text_of(content: Any, field: str) -> str:
    if isinstance(content, list):
        kinds = (str(part.get("type")) for part in content if isinstance(part, dict))
        media = next((kind for kind in kinds if re.search("image|audio|video|file", kind)), None)
        if media:
            raise BadInput(f"the content of {field} should be text, but it has a part of the type {media!r:.60}")
        if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadInput(f"the content of {field} should be text, not {content!r:.60}")
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise BadInput(f"the content of {field} holds a lone surrogate ({content[error.start]!r})") from error
    return content


def tools_of(value: Any) -> tuple[Tool, ...]:
    """Tools of either API in the Chat Completions form, which is what chat templates take."""
    tools = unquoted(value, "tools") if value else []
    if isinstance(tools, list):
        tools = [unquoted(tool, "a tool") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadInput("tools should be a list of objects")
    functions = [tool.get("function", tool) for tool in tools]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise BadInput("each tool should be a function with a name; hosted tools are not supported")
    return tuple(map(_tool, functions))


def _tool(function: dict[str, Any]) -> Tool:
    kept = {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}
    if "parameters" in kept:
        kept["parameters"] = unquoted(kept["parameters"], "a tool's parameters")
    return {"type": "function", "function": kept}


def unquoted(value: Any, field: str) -> Any:
    """Parse the value if it is JSON text, which is how a table's cell or a metadata field holds structure."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{field} is text, but not valid JSON ({error})") from error


def token_limit(body: dict[str, Any], *keys: str) -> int | None:
    for key in keys:
        limit = body.get(key)
        if limit is not None:
            if type(limit) is not int or limit < 1:
                raise BadInput(f"{key} should be a whole number above 0, not {limit!r}")
            return limit
    return None


def mapping_of(value: Any, field: str) -> dict[str, Any]:
    mapping = unquoted(value, field) or {}
    if not isinstance(mapping, dict):
        raise BadInput(f"{field} should be an object")
    return mapping
