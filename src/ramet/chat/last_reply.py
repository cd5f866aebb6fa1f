"""What becomes of the assistant's message that a row's conversation ends with."""

from dataclasses import replace
from typing import Literal, TypeAlias

from ramet.chat.parsing.delimited import COMMON_REASONING
from ramet.errors import BadInput
from ramet.records import Message, Prompt

LastAssistant: TypeAlias = Literal["reference", "prefill", "history"]

_SETTING = "the source's `last_assistant_message`"


def with_last_assistant_as(meaning: LastAssistant, prompt: Prompt) -> Prompt:
    messages = prompt.messages
    if meaning == "history" or messages[-1]["role"] != "assistant":
        return prompt
    end = len(messages) - 1
    while meaning == "reference" and end and messages[end - 1]["role"] == "assistant":
        end -= 1
    if end == 0:
        raise BadInput(f"only the assistant speaks, so no prompt is left. To keep it, set {_SETTING} to history")
    prefill = _prefill(messages[-1]) if meaning == "prefill" else ""
    return replace(prompt, messages=messages[:end], prefill=prefill, left_out=messages[end:])


def as_first_call(call: Prompt, row: Prompt) -> Prompt:
    """For an agent, which gets the whole row and may pass on the messages that are no part of its prompt."""
    if call.raw is not None:
        return call
    if call.prefill and _joined(call.left_out) != _joined(row.left_out):
        return call  # The agent has a prefill of its own.
    count = len(row.left_out)
    if 0 < count < len(call.messages) and _texts(call.messages[-count:]) == _texts(row.left_out):
        call = replace(call, messages=call.messages[:-count])
    return replace(call, prefill=row.prefill)


def _joined(messages: tuple[Message, ...]) -> str:
    return "".join(message.get("reasoning_content", "") + message["content"] for message in messages)


def _texts(messages: tuple[Message, ...]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]


def _prefill(message: Message) -> str:
    if message.get("tool_calls"):
        raise BadInput(
            f"the prompt ends with a tool call, which cannot be continued. Add its result, or set {_SETTING} to "
            "reference if it is the call that the model should make"
        )
    content: str = message["content"]
    reasoning = message.get("reasoning_content")
    if not reasoning:
        return content
    markers = COMMON_REASONING[0]
    return markers.write(reasoning, content) if content else f"{markers.opening}\n{reasoning}"
