"""The form in which a template takes a conversation. What it has no place for is written into the messages' text."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ramet.chat.parsing.delimited import COMMON_REASONING, Reasoning
from ramet.records import Message, Tool

HERMES_EXAMPLE = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'


@dataclass(frozen=True, slots=True)
class Dialect:
    """The default is that of a template which takes nothing but text."""

    content_blocks: bool = False
    takes_system: bool = True
    reasoning: Literal["text", "reasoning_content", "thinking", "reasoning", "block"] = "text"
    reasoning_markers: Reasoning = COMMON_REASONING[0]
    tools: Literal["text", "variable", "system_key"] = "text"
    complete_tools: bool = False
    """Whether a tool must have a description and parameters."""
    calls: Literal["text", "object", "json"] = "text"
    """The form of the arguments, if it takes calls."""
    call_example: str | None = HERMES_EXAMPLE
    """Shown to a model whose template does not say how to make a call."""
    beside_calls: Literal["content", "null_if_empty", "null", "reasoning"] = "content"
    """What becomes of the content of a message with calls."""
    several_calls: bool = True
    takes_results: bool = False

    def write(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[Tool] | None]:
        """The template's `messages` and `tools`. The calls' arguments are given as objects."""
        if not self.several_calls:
            messages = list(_one_call_each(messages))
        written = [self._reply(each) if each["role"] == "assistant" else dict(each) for each in messages]
        if not self.takes_results:
            written = _with_results_as_text(written)
        if tools:
            self._introduce(tools, written)
        if self.content_blocks:
            written = [each | {"content": _blocks(each["content"])} for each in written]
        if not tools or self.tools != "variable":
            return written, None
        return written, list(map(_completed, tools) if self.complete_tools else tools)

    def _reply(self, message: Message) -> Message:
        message = dict(message)
        reasoning = message.pop("reasoning_content", "")
        calls = message.pop("tool_calls", ())
        if calls and self.calls == "text":
            tagged = (f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls)
            message["content"] = "\n".join(filter(None, [message["content"], *tagged]))
        elif calls:
            message["tool_calls"] = [self._call(call) for call in calls]
            if self.beside_calls == "reasoning":
                reasoning = f"{reasoning}\n{message['content']}".strip()
                message["content"] = ""

        if reasoning and self.reasoning == "text":
            message["content"] = self.reasoning_markers.write(reasoning, message["content"])
        elif reasoning and self.reasoning == "block":
            message["content"] = [{"type": "thinking", "thinking": reasoning}, *_blocks(message["content"])]
        elif reasoning:
            message[self.reasoning] = reasoning
        is_null = self.beside_calls == "null" or (self.beside_calls == "null_if_empty" and not message["content"])
        if "tool_calls" in message and is_null:
            message["content"] = None
        return message

    def _call(self, call: Message) -> Message:
        if self.calls == "object":
            return call
        return call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}

    def _introduce(self, tools: Sequence[Tool], messages: list[Message]) -> None:
        """Put into the first message what the template would not say."""
        functions = [tool["function"] for tool in tools]
        guide = f"To use a tool, write {self.call_example} and wait for its result." if self.call_example else ""
        if self.tools == "text":
            guide = "\n".join([f"{guide} The tools are:", *map(_json, functions)])
        if not guide and self.tools == "variable":
            return
        if self.takes_system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        parts = [messages[0]["content"], guide] if self.takes_system else [guide, messages[0]["content"]]
        messages[0]["content"] = "\n\n".join(filter(None, parts))
        if self.tools == "system_key":
            messages[0]["tools"] = _json(functions)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _completed(tool: Tool) -> Tool:
    function = {"description": "", "parameters": {"type": "object", "properties": {}}} | tool["function"]
    return tool | {"function": function}


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Each further call of a message gets a message of its own, after the result of the one before."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        calls = message.get("tool_calls", ())
        if len(calls) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
            message = message | {"tool_calls": calls[:1]}
        yield message
        if message["role"] == "tool" and waiting:
            yield waiting.pop(0)
    yield from waiting


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            earlier = [written.pop()["content"]] if index and messages[index - 1]["role"] == "tool" else []
            message = {"role": "user", "content": "\n".join([*earlier, result])}
        written.append(message)
    return written
