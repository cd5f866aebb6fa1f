"""Renders trial replies with a template. They are made of marker words, which no template holds."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from ramet.chat.parsing.delimiters import CALL_ID, NAME, common_prefix
from ramet.chat.template.dialect import Dialect
from ramet.records import Message, Tool

logger = logging.getLogger(__name__)

Render: TypeAlias = Callable[[list[Message], list[Tool] | None, bool], str]
"""A template, given messages, tools and whether to add the generation prompt."""

SYSTEM, QUESTION, FOLLOW_UP, THOUGHT, ANSWER, RESULT = (
    f"qz{word}" for word in ("system", "question", "followup", "thought", "answer", "result")
)
KEYS, VALUES = ("qzkeya", "qzkeyb"), ("qzvaluea", "qzvalueb")
_LITERALS = "integer", "number", "boolean", "array", "object"
_TYPES = dict.fromkeys(KEYS, "string") | {f"qz{kind}": kind for kind in _LITERALS}
TOOL: Tool = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {key: {"type": kind, "description": "An argument."} for key, kind in _TYPES.items()},
            "required": [],
        },
    },
}


def reply(content: str = "", reasoning: str = "", calls: Sequence[dict[str, Any]] = ()) -> Message:
    """`calls` holds each one's arguments."""
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": f"{CALL_ID}{number}", "type": "function", "function": {"name": NAME, "arguments": arguments}}
            for number, arguments in enumerate(calls)
        ]
    return message


def results_of(message: Message) -> list[Message]:
    return [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in message.get("tool_calls", ())]


def between(text: str, start: str, end: str) -> str:
    """From the last `start` that comes before the first `end`."""
    return text.partition(end)[0].rpartition(start)[2]


@dataclass(frozen=True, slots=True)
class Probe:
    """Each text starts after the user's question, and is empty if the template refuses the conversation."""

    render: Render
    dialect: Dialect
    with_system: bool = False
    ends: frozenset[str] = frozenset()

    def with_dialect(self, **changes: Any) -> Self:
        return replace(self, dialect=replace(self.dialect, **changes))

    def whole(self, *messages: Message, tools: Sequence[Tool] = (), for_reply: bool = False) -> str:
        """The whole text, including the question and all that comes before it."""
        system = [{"role": "system", "content": SYSTEM}] if self.with_system else []
        written = self.dialect.write([*system, {"role": "user", "content": QUESTION}, *messages], tools)
        try:
            return self.render(*written, for_reply)
        except Exception as error:
            logger.debug("The chat template refused a trial conversation: %r", error)
            return ""

    def prompt(self, tools: Sequence[Tool] = ()) -> str:
        return self.whole(tools=tools, for_reply=True).partition(QUESTION)[2]

    def as_last(self, message: Message) -> str:
        """The text of a conversation that ends with this reply."""
        return self.whole(message, tools=tools_for(message)).partition(QUESTION)[2]

    def as_earlier(self, message: Message) -> str:
        """The text of a conversation that goes on after this reply, with its calls' results or a further question."""
        following = results_of(message) or [{"role": "user", "content": FOLLOW_UP}]
        return self.whole(message, *following, tools=tools_for(message), for_reply=True).partition(QUESTION)[2]

    def written(self, message: Message) -> str:
        """What the model would write for it, without its end token. Some templates leave out a last reply's calls."""
        prompt = self.prompt(tools_for(message))
        texts = [self.as_earlier(message).partition(RESULT)[0]] if "tool_calls" in message else []
        for text in [*texts, self.as_last(message)]:
            text = text.removeprefix(common_prefix(prompt, text))
            end = self.first_end(text)
            if end is not None:
                return text[:end]
        return text

    def first_end(self, text: str) -> int | None:
        return min((text.index(end) for end in self.ends if end in text), default=None)


def tools_for(message: Message) -> list[Tool]:
    return [TOOL] if "tool_calls" in message else []
