"""The interface of a parser, and the assistant message that is built from its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ramet.chat.calls import Call, Malformed, checked_calls
from ramet.records import Message, Prompt, Tool


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: Sequence[Call | Malformed]
    after_reasoning: str
    """The end of the text, which holds the content and the calls as they were written."""


class Parser(Protocol):
    def parse(self, text: str, tools: Sequence[Tool], prompt_text: str = "", *, cut_off: bool = False) -> Parsed:
        """Calls are looked for only if there are tools. The prompt may have opened the reasoning.

        The last call may lack its closing, unless the text was `cut_off` by a limit.
        """


@dataclass(frozen=True, slots=True)
class Reader:
    parser: Parser
    parses_reasoning: bool = True
    takes_several_calls: bool = True

    def message(self, text: str, prompt: Prompt, prompt_text: str = "", *, cut_off: bool = False) -> Message:
        reasoning, content, calls, after_reasoning = self.parser.parse(text, prompt.tools, prompt_text, cut_off=cut_off)
        if not self.parses_reasoning:
            content = (text.removesuffix(after_reasoning) + content).strip() if calls else text
            reasoning = ""
            after_reasoning = text
        if prompt.single_call:
            calls = calls[:1]
        if len(calls) > 1 and not self.takes_several_calls:
            calls = [Malformed("make one tool call at a time")]
        message: Message = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = checked_calls(calls, after_reasoning, prompt.tools, call_prefix(prompt))
        return message


def call_prefix(prompt: Prompt) -> str:
    """The start of a call's id. With the call's number it has nine characters, as Mistral's template demands."""
    return f"call{len(prompt.messages):04d}"
