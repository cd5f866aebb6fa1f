"""JSON in UTF-8. Integers of any size stay exact, and NaN and infinity are written as null."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from ramet.errors import BadInput

MAX_NESTING = 64

# What Python's `json` writes and msgspec refuses: NaN, infinity and lone surrogates. And a byte-order mark.
_BEYOND_MSGSPEC = re.compile(rb"NaN|Infinity|\\u[dD]|\xef\xbb\xbf")


def _fallback(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_fallback)


def dumps(value: Any) -> bytes:
    try:
        return _ENCODER.encode(value)
    except (TypeError, UnicodeEncodeError):
        return _ENCODER.encode(_writable(value))


def _writable(value: Any) -> Any:
    """Replace the two things that the encoder refuses: unusual keys, and lone surrogates."""
    if isinstance(value, Mapping):
        return {_writable(str(key)): _writable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_writable, value))
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def loads(data: bytes) -> Any:
    with _reading():
        return _within_nesting(json.loads(data.decode("utf-8-sig")), data)


def loads_reply(data: bytes) -> Any:
    """The same as `loads`, and twice as fast on the lists of token ids that servers send."""
    outline = data.translate(None, b"0123456789,")  # Much shorter, to search.
    if _BEYOND_MSGSPEC.search(outline):
        return loads(data)
    with _reading():
        return _within_nesting(msgspec.json.decode(data), outline)


def not_utf8(error: UnicodeDecodeError) -> str:
    """The message quotes the text around the fault, so that the user can search for it."""
    return f"not UTF-8 text, at {error.object[max(0, error.start - 20) : error.end + 20]!r}"


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise BadInput(f"the JSON nests more than {MAX_NESTING} deep") from error
    except UnicodeDecodeError as error:
        raise BadInput(not_utf8(error)) from error
    except (ValueError, msgspec.DecodeError) as error:
        raise BadInput(f"not valid JSON ({error})") from error


def _within_nesting(value: Any, data: bytes) -> Any:
    if data.count(b"{") + data.count(b"[") <= MAX_NESTING:
        return value
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (item.values() if type(item) is dict else item for item in level)
        level = [child for items in children for child in items if type(child) in (dict, list)]
        if not level:
            return value
    raise RecursionError
