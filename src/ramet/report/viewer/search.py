"""Finds a phrase in rollouts, whatever its case and spacing. `phrase.js` does the same within the page.

The list of groups shows a text on one line, and cuts it with an ellipsis. So that what is copied from there is found,
any white space matches any other, and an ellipsis matches any text.
"""

import re
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from ramet.report.viewer.index import SLICE_S, Index
from ramet.report.viewer.tail import parsed

_BEFORE, _AFTER = 40, 120


class _Turn(msgspec.Struct, gc=False):
    message: dict[str, Any]


class _Texts(msgspec.Struct, gc=False):
    group_id: str
    messages: list[dict[str, Any]]
    turns: list[_Turn]
    error: str | None = None


_read_texts = msgspec.json.Decoder(_Texts).decode


def search(index: Index, phrase: str, after: int = 0) -> dict[str, Any]:
    """Search the groups announced after that serial, for one time slice. Each hit has the text around it."""
    parts = list(filter(None, map(_on_one_line, phrase.lower().split("…")))) or [phrase.strip()]
    deadline = time.monotonic() + SLICE_S
    # JSON never escapes these characters, so lines without the phrase's longest run of them need no parsing.
    plain = max(re.findall(r"[a-z0-9_.,:;=-]+", " ".join(parts)), key=len, default="").encode()
    hits: list[list[Any]] = []
    for serial, group in index.announced_after(after):
        if time.monotonic() > deadline:
            return {"hits": hits, "after": after, "more": True}
        after = serial
        data = index.bytes_of(group)
        excerpt = _excerpt(data, parts, plain) if plain in data.lower() else None
        if excerpt is not None:
            hits.append([group.file, group.identity["group_id"], excerpt, index.generation_of(group)])
    return {"hits": hits, "after": after, "more": False}


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _excerpt(data: bytes, parts: list[str], plain: bytes) -> str | None:
    for line in data.split(b"\n"):
        if plain not in line.lower():
            continue
        for text in map(_on_one_line, _texts(line)):
            if _has_in_order(text.lower(), parts):
                place = text.lower().find(parts[0])
                return text[max(0, place - _BEFORE) : place + len(parts[0]) + _AFTER]
    return None


def _has_in_order(text: str, parts: list[str]) -> bool:
    for part in parts:
        if part not in text:
            return False
        text = text[text.index(part) + len(part) :]
    return True


def _texts(line: bytes) -> Iterator[str]:
    try:
        rollout = _read_texts(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return
    for message in (*rollout.messages, *(turn.message for turn in rollout.turns)):
        said = [message.get("reasoning_content"), message.get("content")]
        for call in message.get("tool_calls") or ():
            said += _call_texts(call.get("function", {}))
        yield from (text for text in said if isinstance(text, str))
    yield from (rollout.error or "", rollout.group_id)


def _call_texts(function: dict[str, Any]) -> list[Any]:
    """With the arguments' values free of JSON's escapes. One of them is the text of a malformed call."""
    arguments = function.get("arguments")
    values = parsed(arguments.encode()) if isinstance(arguments, str) else None
    if not isinstance(values, dict):
        values = {}
    return [*values.values(), function.get("name"), arguments]
