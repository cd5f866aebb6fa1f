"""Rows in the layouts of supervised data, Alpaca's and ShareGPT's, and conversations that a cell holds as text."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ramet.chat.messages import unquoted
from ramet.data.fields import as_text, steps_of, structure_in
from ramet.errors import BadInput
from ramet.records import Message, Row

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")

_SPEAKERS = {"human": "user", "observation": "tool", "function_response": "tool"}
_SPEAKERS |= dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model"], "assistant")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_WRAPPED_LIST = re.compile(r"""\s*\{\s*["'](messages|conversations?)["']\s*:\s*\[""")
_SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|developer|user|human)["']""")
_TEXT_KEY = re.compile(r"""["'](content|value)["']\s*:""")
_AS_WORDS = "If it is meant as the user's words, give the source a `prompt_file` that has {prompt}"


def with_prompt_field(row: Row, columns: Mapping[str, str], template_fields: Collection[str] | None) -> Row:
    """The row with a `prompt` or `messages`, if it has them by other names."""
    if row.get("responses_create_params") is not None:
        if "prompt" in columns or "messages" in columns:
            raise BadInput("`columns` names a prompt, but the row's responses_create_params has one too")
        return row
    # A table of rows in several layouts has nulls in the columns of the others.
    has_prompt = row.get("prompt") is not None or row.get("messages") is not None
    if not has_prompt:
        for column in CONVERSATION_COLUMNS:
            if row.get(column) is not None:
                return row | {"messages": with_system(conversation_in(row[column], column), row)}
    is_alpaca = columns.get("prompt", "").lower() == "instruction" or (not has_prompt and "instruction" in row)
    if is_alpaca:
        paths = [*columns.values()]
        if template_fields is not None:
            paths += [*template_fields, "system", "history"]  # A template makes a single message.
        used = {steps_of(path)[0].lower() for path in paths}
        return row | {"prompt": _alpaca_prompt(row, used)}
    return row


def conversation_in(value: Any, field: str) -> Any:
    """Messages with roles, also from ShareGPT's layout or from JSON text. Any other value is returned as it is."""
    if isinstance(value, str):
        value = _parsed(value, field) if _LIST_OF_OBJECTS.match(value) else unquoted(value, field)
    if not is_sharegpt(value):
        return value
    return [_message(turn, f"{field}[{index}]") for index, turn in enumerate(value)]


def conversation_or_text(text: str) -> Any:
    """The messages that a `prompt` spells out, or else the text. A plain question may also start with a JSON list."""
    wrapped = _WRAPPED_LIST.match(text)
    if not (wrapped or _LIST_OF_OBJECTS.match(text)) or not _SPEAKER_KEY.search(text) or not _TEXT_KEY.search(text):
        return text
    if wrapped and text.rstrip().endswith("}"):
        raise BadInput(
            f"prompt is an object with {wrapped[1]}. Reach them with the source's `columns: "
            f"{{messages: prompt.{wrapped[1]}}}`. {_AS_WORDS}"
        )
    # A list that never closes has been cut off, as a spreadsheet does to a long cell.
    has_words_after = not text.rstrip().endswith("]") and re.search(r"\}\s*\]", text)
    return text if wrapped or has_words_after else _parsed(text, "prompt")


def is_sharegpt(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, dict) and "from" in turn for turn in value)


def _parsed(text: str, field: str) -> Any:
    try:
        return structure_in(text, field)
    except BadInput as error:
        raise BadInput(
            f"{field} looks like a list of messages, but is not valid JSON ({error.__cause__}). {_AS_WORDS}"
        ) from error


def _message(turn: dict[str, Any], field: str) -> Message:
    speaker = str(turn["from"]).strip().lower()
    text = turn.get("value")
    weight = {"weight": turn["weight"]} if "weight" in turn else {}
    if speaker == "function_call":
        calls = unquoted(text, field)
        listed = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "content": "", "tool_calls": listed} | weight
    return {"role": _SPEAKERS.get(speaker, speaker), "content": text} | weight


def with_system(messages: Any, row: Row) -> Any:
    """Put the row's `system` column first, unless the messages have a system message already."""
    if not _is_text(row.get("system")) or not isinstance(messages, list):
        return messages
    if any(isinstance(message, dict) and message.get("role") in ("system", "developer") for message in messages):
        return messages
    return [{"role": "system", "content": row["system"]}, *messages]


def _alpaca_prompt(row: Row, used: Collection[str]) -> Any:
    """Dolly calls the input `context`. LLaMA-Factory adds `system`, and `history` as pairs of question and reply."""
    instruction = row.get("instruction") if row.get("prompt") is None else row["prompt"]
    if not isinstance(instruction, str):
        return instruction
    unused = {field: value for field, value in row.items() if field not in used}
    parts = [instruction, as_text(unused.get("input")), as_text(unused.get("context"))]
    question = "\n\n".join(filter(_is_text, parts))
    history = unused.get("history") or []
    if isinstance(history, str):
        history = structure_in(history, "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadInput("history should be a list of pairs, each a question and its reply")
    messages = []
    for asked, replied in history:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
    messages = with_system(messages, unused)
    return [*messages, {"role": "user", "content": question}] if messages else question


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())
