"""Reads a model's text into an assistant message: its reasoning, its final text and its tool calls.

No text makes this fail. A call that is malformed, or names a tool that was not declared, becomes a call of
`invalid_tool_call` with the reason as an argument. So every message can be rendered again, and no agent is ever handed
a name that the model made up.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ramet.chat.messages import tool_call
from ramet.records import Message, Tool

INVALID_CALL = "invalid_tool_call"
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""Must survive decoding, even where a tokenizer calls them special."""

_MAX_NESTING = 32
_BARE_CALL = re.compile(
    r'\s*(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*'
    r'"(?:parameters|arguments)")'
)
_FUNCTION_TAG = re.compile(r"\s*<function=([^>\n]*)>")
_SEPARATOR = re.compile(r"[\s;,]*")


class _Malformed(Exception):
    pass


def split_reasoning(text: str, *, opened: bool = False) -> tuple[str | None, str]:
    """(reasoning, rest). `opened` says that the prompt ends inside the tag. Unfinished reasoning leaves no rest."""
    reasoning, closed, rest = text.rpartition("</think>")
    if not closed:
        if not opened and not text.lstrip().startswith("<think>"):
            return None, text
        reasoning, rest = text, ""
    return reasoning.strip().removeprefix("<think>").strip(), rest.lstrip()


def assistant_message(text: str, reasoning: str | None, tools: Sequence[Tool], call_prefix: str) -> Message:
    """Calls are looked for only if there are tools. Their ids are the prefix and a number."""
    content, written = _written_calls(text) if tools else (text, [])
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if written:
        message["tool_calls"] = [_checked_call(f"{call_prefix}{n}", call, tools) for n, call in enumerate(written)]
    return message


def _checked_call(call_id: str, written: Any, tools: Sequence[Tool]) -> dict[str, Any]:
    """A call in OpenAI form, from its text or from an object with a name and arguments."""
    try:
        name, arguments = _name_and_arguments(written, {tool["function"]["name"]: tool for tool in tools})
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()
    except _Malformed as error:
        return invalid_call(call_id, str(error))
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else "it holds a value that JSON cannot"
        return invalid_call(call_id, f"the tool call is not valid JSON: {reason}")
    return tool_call(call_id, name, text)


def rechecked(call_id: str, function: dict[str, str], tools: Sequence[Tool]) -> dict[str, Any]:
    """A call that another program has parsed. One that a Ramet has found invalid keeps its reason."""
    if function["name"] == INVALID_CALL:
        return tool_call(call_id, INVALID_CALL, function["arguments"])
    return _checked_call(call_id, function, tools)


def invalid_call(call_id: str, reason: str) -> dict[str, Any]:
    return tool_call(call_id, INVALID_CALL, json.dumps({"error": reason}))


def _written_calls(text: str) -> tuple[str, list[Any]]:
    if "<tool_call>" in text:
        before, *tagged = text.split("<tool_call>")
        parts = [part.partition("</tool_call>") for part in tagged]
        return "".join([before, *(after for _, _, after in parts)]).strip(), [call for call, _, _ in parts]
    if opening := _BARE_CALL.match(text):
        return "", list(_bare_calls(text, opening.end()))
    return text, []


def _bare_calls(text: str, position: int) -> Iterator[Any]:
    """Llama's form: JSON objects, one after another, as the whole reply."""
    while text.startswith("{", position):
        try:
            call, end = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError):
            yield text[position:]
            return
        yield call
        position = separator.end() if (separator := _SEPARATOR.match(text, end)) else end


def _name_and_arguments(written: Any, tools: dict[str, Tool]) -> tuple[str, dict[str, Any]]:
    if isinstance(written, str):
        tag = _FUNCTION_TAG.match(written)
        written = _tagged_call(tag[1], written, tools) if tag else json.loads(written, strict=False)
    if not isinstance(written, dict) or not isinstance(name := written.get("name"), str):
        raise _Malformed('a tool call should be a JSON object with a "name" and "arguments"')
    if name not in tools:
        raise _Malformed(f"there is no tool {name!r:.60}; the tools are {', '.join(tools)}")
    arguments = written.get("arguments", written.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}", strict=False)
    if not isinstance(arguments, dict | None):
        raise _Malformed(f"the arguments of {name} should be a JSON object")
    if not _shallow(arguments, _MAX_NESTING):
        raise _Malformed(f"the arguments of {name} nest more than {_MAX_NESTING} deep")
    return name, arguments or {}


def _tagged_call(name: str, text: str, tools: dict[str, Tool]) -> dict[str, Any]:
    """Qwen3-Coder's form, where only the schema tells text from JSON."""
    schema = tools.get(name, {}).get("function", {}).get("parameters") or {}
    arguments: dict[str, Any] = {}
    for part in text.split("<parameter=")[1:]:
        key, _, value = part.partition("</parameter>")[0].partition(">")
        arguments[key] = value.removeprefix("\n").removesuffix("\n")
        if (schema.get("properties") or {}).get(key, {}).get("type") != "string":
            try:
                arguments[key] = json.loads(value)
            except ValueError:
                continue
    return {"name": name, "arguments": arguments}


def _shallow(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    return depth > 0 and all(
        _shallow(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value)
    )
