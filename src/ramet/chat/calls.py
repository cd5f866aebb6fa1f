"""Checks a model's tool calls, and gives the invalid ones a form for Ramet and another for everyone else.

Within Ramet, a call that is malformed or names an undeclared tool is a call of `invalid_tool_call`. So every message
can be rendered again, and the model can be shown its error. The arguments hold the `error` and what the model wrote.
Outside, that would pass for a good call, so a message leaves `as_served`.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ramet.chat.messages import tool_call
from ramet.records import Message, Tool

INVALID_CALL = "invalid_tool_call"
MAX_NESTING = 32


class Malformed(Exception):
    """Its message is shown to the model."""


class Call(NamedTuple):
    name: str
    arguments: Any
    """An object, or JSON text."""


def checked_calls(written: Sequence[Call | Malformed], text: str, tools: Sequence[Tool], prefix: str) -> list[Message]:
    """The calls that were read from `text`, in OpenAI form. Their ids are the prefix and a number."""
    calls = []
    unsaved = {"text": text}  # Only the first malformed call keeps it.
    for number, call in enumerate(written):
        try:
            if isinstance(call, Malformed):
                raise call
            calls.append(_checked(f"{prefix}{number}", call, tools))
        except Malformed as error:
            calls.append(_invalid(f"{prefix}{number}", str(error), **unsaved))
            unsaved = {}
    return calls


def rechecked(call_id: str, function: dict[str, str], tools: Sequence[Tool]) -> Message:
    """A call that another program has parsed. One that was saved as invalid keeps its reason."""
    name, arguments = function["name"], function["arguments"]
    if name == INVALID_CALL:
        return tool_call(call_id, name, arguments)
    try:
        return _checked(call_id, Call(name, arguments), tools)
    except Malformed as error:
        return _invalid(call_id, str(error), name=name, arguments=arguments)


def as_served(message: Message) -> Message:
    """As a vLLM server gives it: a call of an undeclared tool stands, and one malformed call leaves all as text."""
    calls = message.get("tool_calls", ())
    faults = {index: _fault(call) for index, call in enumerate(calls) if call["function"]["name"] == INVALID_CALL}
    if not faults:
        return message
    if all({"name", "arguments"} <= fault.keys() for fault in faults.values()):
        restored = list(calls)
        for index, fault in faults.items():
            restored[index] = tool_call(calls[index]["id"], fault["name"], fault["arguments"])
        return message | {"tool_calls": restored}
    text = next((fault["text"] for fault in faults.values() if "text" in fault), message["content"])
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def all_as_served(messages: Iterable[Message]) -> Iterator[Message]:
    """The results of calls that have become text are the user's messages."""
    became_text = False
    for message in messages:
        if message["role"] == "tool":
            yield {"role": "user", "content": message["content"]} if became_text else message
            continue
        served = as_served(message)
        became_text = bool(message.get("tool_calls")) and "tool_calls" not in served
        yield served


def read_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that starts there, and its end. Models write line breaks within strings as they are."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise Malformed(f"the tool call is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise Malformed("the tool call is not valid JSON: it holds a value that is too large") from None


def _checked(call_id: str, call: Call, tools: Sequence[Tool]) -> Message:
    arguments = _argument_text(call)
    names = [tool["function"]["name"] for tool in tools]
    if call.name in names:
        return tool_call(call_id, call.name, arguments)
    error = f"there is no tool {call.name!r:.60}; the tools are {', '.join(names)}"
    return _invalid(call_id, error, name=call.name, arguments=arguments)


def _argument_text(call: Call) -> str:
    arguments = call.arguments
    subject = f"the arguments of {call.name!a:.60}"
    if isinstance(arguments, str):
        text = arguments.strip() or "{}"
        arguments, end = read_json(text)
        if end < len(text):
            raise Malformed("the tool call is not valid JSON: Extra data")
    if not isinstance(arguments, dict | None):
        raise Malformed(f"{subject} should be a JSON object")
    if not _is_shallow(arguments, MAX_NESTING):
        raise Malformed(f"{subject} nest more than {MAX_NESTING} deep")
    try:
        text = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
        (call.name + text).encode()
    except (ValueError, TypeError):
        raise Malformed("the tool call is not valid JSON: it holds a value that JSON cannot") from None
    return text


def _is_shallow(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_shallow(item, depth - 1) for item in items)


def _invalid(call_id: str, error: str, **written: str) -> Message:
    return tool_call(call_id, INVALID_CALL, json.dumps({"error": error, **written}))


def _fault(call: Message) -> dict[str, str]:
    """What `_invalid` has saved. A row's history may hold any call by that name, so nothing is taken for granted."""
    try:
        return {key: value for key, value in json.loads(call["function"]["arguments"]).items() if type(value) is str}
    except (ValueError, AttributeError):
        return {}
