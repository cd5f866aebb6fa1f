"""Finds a phrase in rollouts, whatever its case. `source.js` does the same within an exported file."""

import re
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from ramet.report.viewer.index import SLICE_S, Index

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
    """A slice of time's worth of the groups announced after that serial, each hit with the text around it."""
    phrase, deadline = phrase.lower(), time.monotonic() + SLICE_S
    # JSON never escapes these characters, so lines without the phrase's longest run of them need no parsing.
    plain = max(re.findall(r"[a-z0-9 _.,:;=-]+", phrase), key=len, default="").encode()
    hits, more = [], False
    for serial, group in index.announced_after(after):
        if more := time.monotonic() > deadline:
            break
        after, data = serial, index.bytes_of(group)
        if plain in data.lower() and (excerpt := _excerpt(data, phrase, plain)) is not None:
            hits.append([group.file, group.identity["group_id"], excerpt, index.generation_of(group)])
    return {"hits": hits, "after": after, "more": more}


def _excerpt(data: bytes, phrase: str, plain: bytes) -> str | None:
    for line in data.split(b"\n"):
        for text in _texts(line) if plain in line.lower() else ():
            if (place := text.lower().find(phrase)) >= 0:
                return text[max(0, place - _BEFORE) : place + len(phrase) + _AFTER]
    return None


def _texts(line: bytes) -> Iterator[str]:
    try:
        rollout = _read_texts(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return
    for message in (*rollout.messages, *(turn.message for turn in rollout.turns)):
        functions = (call.get("function", {}) for call in message.get("tool_calls") or ())
        calls = (function.get(part) for function in functions for part in ("name", "arguments"))
        said = (message.get("reasoning_content"), message.get("content"), *calls)
        yield from (text for text in said if isinstance(text, str))
    yield from (rollout.error or "", rollout.group_id)
