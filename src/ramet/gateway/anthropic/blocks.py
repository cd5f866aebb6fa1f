"""Between content blocks and messages in the Chat Completions form. A reply's blocks read back as the same message."""

import base64
import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ramet.chat.messages import text_of, tool_call
from ramet.errors import BadInput
from ramet.gateway.callers import Body
from ramet.records import Message

_BLOCK_TYPES = {"system": ("text",), "user": ("text", "tool_result"), "assistant": ("text", "thinking", "tool_use")}
_SIGNATURE = "ramet:"
"""Reasoning that an agent has asked not to see follows this, and so still comes back."""


def conversation_of(system: Any, messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise BadInput("messages should be a list of messages")
    turns = [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if system:
        turns.insert(0, ("system", _blocks(system, "system", _BLOCK_TYPES["system"])))
    conversation: list[Message] = []
    # Neighbours of one role are one turn.
    for role, neighbours in groupby(turns, key=lambda turn: turn[0]):
        blocks = [block for _, own in neighbours for block in own]
        conversation += [_assistant_message(blocks)] if role == "assistant" else _other_messages(role, blocks)
    return conversation


def blocks_of(message: Message, thinking: Body) -> list[Body]:
    blocks: list[Body] = []
    reasoning = message.get("reasoning_content")
    calls = message.get("tool_calls", ())
    # An agent that has not asked for thinking takes the first block of a plain reply for the answer.
    if reasoning and (calls or thinking.get("type") in ("enabled", "adaptive")):
        blocks.append(_thinking_block(reasoning, is_omitted=thinking.get("display") == "omitted"))
    if message["content"] or not calls:
        blocks.append({"type": "text", "text": message["content"]})
    return [*blocks, *map(_tool_use_block, calls)]


def _turn(message: Any, field: str) -> tuple[str, list[Body]]:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role not in _BLOCK_TYPES:
        raise BadInput(f"{field} should be a message with the role user or assistant")
    return role, _blocks(message.get("content"), f"{field}.content", _BLOCK_TYPES[role])


def _blocks(content: Any, field: str, types: tuple[str, ...]) -> list[Body]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise BadInput(f"{field} should be text or a list of content blocks")
    for block in blocks:
        if block.get("type") not in types:
            raise BadInput(
                f"{field} has a block of the type {block.get('type')!r:.60}, which is not supported. "
                f"It may hold {', '.join(types)}"
            )
    return blocks


def _texts(blocks: list[Body]) -> list[str]:
    return [text_of(block.get("text"), "a text block") for block in blocks if block["type"] == "text"]


def _other_messages(role: str, blocks: list[Body]) -> Iterator[Message]:
    results = [block for block in blocks if block["type"] == "tool_result"]
    yield from map(_tool_message, results)
    texts = _texts(blocks)
    if texts or not results:
        yield {"role": role, "content": "\n\n".join(texts)}


def _tool_message(result: Body) -> Message:
    if not isinstance(result.get("tool_use_id"), str):
        raise BadInput("a tool_result block should have a tool_use_id")
    text = "\n\n".join(_texts(_blocks(result.get("content") or "", "a tool_result", ("text",))))
    # Chat templates have no flag for it.
    if result.get("is_error") and not text.startswith("Error"):
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": result["tool_use_id"], "content": text}


def _assistant_message(blocks: list[Body]) -> Message:
    """Nothing is put between its blocks, which may be a prefill and what continued it."""
    return {
        "role": "assistant",
        "content": "".join(_texts(blocks)),
        "reasoning_content": "".join(_reasoning(block) for block in blocks if block["type"] == "thinking"),
        "tool_calls": [_call(block) for block in blocks if block["type"] == "tool_use"],
    }


def _call(block: Body) -> Message:
    match block:
        case {"id": str(call_id), "name": str(name), "input": dict(arguments)}:
            return tool_call(call_id, name, json.dumps(arguments, ensure_ascii=False))
    raise BadInput("a tool_use block should have an id, a name and an object as its input")


def _tool_use_block(call: Message) -> Body:
    function = call["function"]
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):  # An endpoint has passed a malformed call on.
        arguments = {"arguments": function["arguments"]}
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}


def _thinking_block(reasoning: str, *, is_omitted: bool) -> Body:
    if is_omitted:
        return {
            "type": "thinking",
            "thinking": "",
            "signature": _SIGNATURE + base64.b64encode(reasoning.encode()).decode(),
        }
    return {"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE}


def _reasoning(block: Body) -> str:
    signature = str(block.get("signature"))
    if block.get("thinking") or not signature.startswith(_SIGNATURE):
        return text_of(block.get("thinking"), "a thinking block")
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError as error:
        raise BadInput("the signature of a thinking block has been changed") from error
