"""A row's own assistant messages, each with the prompt that the sampler would be given for it."""

import math
import re
from dataclasses import replace
from typing import TypeAlias

from ramet.chat.messages import messages_of, unquoted, without_token_fields
from ramet.errors import BadInput
from ramet.records import Message, Prompt, Row

Demonstration: TypeAlias = list[tuple[Prompt, Message]]

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{.*["']role["']\s*:""", re.DOTALL)


def demonstration_of(prompt: Prompt, row: Row) -> Demonstration:
    """With a `completion`, the assistant's messages in the prompt are only context. So is one whose `weight` is 0.

    A row whose completion is empty has nothing to train on, which is no fault of its source.
    """
    # Alpaca's rows call it `output`, and Dolly's `response`. Beside a conversation, those repeat its first reply.
    is_alpaca = "instruction" in row and not prompt.left_out
    names = ("completion", "output", "response") if is_alpaca else ("completion",)
    completion = _completion(row, names)
    if not completion and row.keys() & names and not (prompt.left_out or row.get("messages")):
        return []
    if completion and prompt.prefill:
        completion[0] = completion[0] | {"content": prompt.prefill + completion[0]["content"]}
    conversation = [*prompt.messages, *(completion or prompt.left_out)]
    if not completion and row.get("prompt") and row.get("messages") and conversation[-1]["role"] != "assistant":
        conversation = _with_system_of(prompt, messages_of(row["messages"], "messages"))
    first = len(prompt.messages) if completion else 1
    pairs = []
    for index, message in enumerate(conversation[first:], first):
        if message["role"] == "assistant" and message.get("weight") != 0:
            prefill = prompt.prefill if completion and index == first else ""
            pairs.append((replace(prompt, messages=tuple(conversation[:index]), prefill=prefill), message))
    if not pairs:
        raise BadInput(
            "there is no assistant message to train on. Give the row `messages` with one, or a `completion`, which the "
            "source's `columns: {completion: ...}` can name"
        )
    return pairs


def _completion(row: Row, names: tuple[str, ...]) -> list[Message]:
    value = next((row[name] for name in names if row.get(name) not in (None, "", [])), None)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return []
    if all(isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell) for cell in (row.get("prompt"), value)):
        value = unquoted(value, "completion")
    if isinstance(value, str | int | float):
        value = [{"role": "assistant", "content": str(value)}]
    return list(map(without_token_fields, messages_of(value, "completion")))


def _with_system_of(prompt: Prompt, messages: tuple[Message, ...]) -> list[Message]:
    """For rows whose `prompt` only repeats the first question of their `messages`."""
    lacks_system = prompt.messages[0]["role"] == "system" and messages[0]["role"] != "system"
    system = [prompt.messages[0]] if lacks_system else []
    return [*system, *map(without_token_fields, messages)]
