"""Finds secrets, and masks them by value.

A command registers those of its config and its environment variables for as long as it runs. Whatever it writes,
logs or shows the model goes through one of two functions:

- `masked` is for data, such as rollouts. It leaves alone a value that could be an ordinary word, such as `postgres`.
- `masked_error` is for errors and logs. It masks every value, and what a URL or a header shows to be a credential.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

MASK = "<secret>"

_SHORTEST = 7
"""A shorter value would match too much other text."""
_WITHOUT_CREDENTIALS = ("shaping", "data")
"""The sections whose keys name rules, sets and columns, and hold no credential."""
_SECRET_KEY = re.compile(
    r"((api|access|secret|private|subscription|license).?keys?|token|secrets?|pass(words?|wd|phrase)|credentials?"
    r"|authorization|cookies?|(^|[_-])(auth|bearer)|(?-i:_KEY|_PASS))(_?\d+)?$",
    re.I,
)
_ANY_KEY = re.compile(r"(^|[_-])(key|pass|pwd)$", re.I)
_SECRET_PARAMETER = re.compile(r"(^|[_-])(key|sig|signature|code|pwd|pass|appid|sas)$", re.I)
_PROSE_KEY = re.compile(r"prompt|template|principle|rubric|description|instruction", re.I)
_WORD = re.compile(r"[^\W\d_]{1,11}|[a-z]{1,7}[_-][a-z]{1,7}")
_READABLE = re.compile(r"([a-z]{0,14}([A-Z][a-z]{2,14}){0,4}|[A-Z]{1,8})(\d{1,8}[A-Za-z]?)?")
"""A part of a name such as `bfloat16`, `rewards.py:exact` or `Qwen/Qwen3-0.6B`."""
_SPECIAL_TOKEN = re.compile(r"[<\[].*[>\]]")

_URL_PASSWORD = re.compile(r"://[^/:@\s\"]*:([^/@\s\"]+)@")
_BEARER = re.compile(r"\bBearer\s+([\w.~+/=-]{7,})")
_ISSUED = re.compile(r"\b((?:sk-|hf_|ghp_|github_pat_|nvapi-|xox[bp]-)[\w-]{16,})")
_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^&#\s'\"<>\\]+)")
_FLAG = re.compile(r"(?:^|\s)--?([\w-]+)[=\s]+['\"]?([^\s'\"-][^\s'\"]*)")
_ASSIGNMENT = re.compile(r"(?:^|\s)([A-Z][A-Z\d_]+)=['\"]?([^\s'\"]+)")
_HEADER = re.compile(r"(?:-H|--header)[=\s]+['\"]?([\w-]+):\s*(?:Bearer |Basic )?([^\s'\"]+)")
_PART = re.compile(r"(?:^(?:Bearer|Basic|Token) |=|:)([^\s;]+)")
"""Of a header's value, of cookies, or of `user:password`."""


class _Registry:
    def __init__(self) -> None:
        self._counts = Counter[tuple[str, bool]]()
        self.in_data: tuple[str, ...] = ()
        self.in_errors: tuple[str, ...] = ()

    def count(self, secrets: Iterable[str], errors_only: bool, change: int) -> None:
        self._counts += Counter({(secret, errors_only): change for secret in secrets})
        self.in_errors = _longest_first(secret for secret, _ in self._counts)
        in_data = (secret for secret, only in self._counts if not only)
        self.in_data = _longest_first(secret for secret in in_data if not _WORD.fullmatch(secret))


_registry = _Registry()


def _longest_first(secrets: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(secrets), key=len, reverse=True))


@contextmanager
def hiding(secrets: Iterable[str], *, errors_only: bool = False) -> Iterator[None]:
    """In the block, these are masked throughout the process, as a URL or a `repr` spells them too."""
    forms = {form for secret in secrets for form in (secret, quote(secret, safe=""), repr(secret)[1:-1])}
    if not forms:
        yield
        return
    _registry.count(forms, errors_only, 1)
    try:
        yield
    finally:
        _registry.count(forms, errors_only, -1)


def hidden() -> list[str]:
    """The registered secrets, to pass to another process."""
    return list(_registry.in_errors)


def masked(value: Any, also: Iterable[str] = ()) -> Any:
    """Text, or nested mappings and lists of it. The value itself is returned if there is nothing to mask."""
    secrets = _longest_first([*_registry.in_data, *also]) if also else _registry.in_data
    return _map_texts(value, lambda text: _mask(text, secrets)) if secrets else value


def masked_json(data: bytes, decode: Callable[[bytes], Any], encode: Callable[[Any], bytes]) -> bytes:
    """As `masked`, at the cost of a search where there is nothing to mask."""
    if any(encode(secret)[1:-1] in data for secret in _registry.in_data):
        return encode(masked(decode(data)))
    return data


def masked_error(text: str) -> str:
    text = _mask(text, _registry.in_errors)
    return _mask(text, _longest_first(credentials_in(text)))


def masked_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """As `masked_settings`, for a whole config."""
    result: dict[str, Any] = masked_settings(config)
    for key in _named_sections(config):
        result[key] = {name: masked_settings(each) for name, each in config[key].items()}
    return result | {key: masked(config[key]) for key in _WITHOUT_CREDENTIALS if key in config}


def secrets_in_config(config: Mapping[str, Any]) -> set[str]:
    named = _named_sections(config)
    others = {key: value for key, value in config.items() if key not in (*named, *_WITHOUT_CREDENTIALS)}
    return secrets_in([others, *(list(config[key].values()) for key in named)])


def _named_sections(config: Mapping[str, Any]) -> list[str]:
    """The name of an environment or a judge never marks a secret, even if it ends in `token`."""
    return [key for key in ("env", "judges") if isinstance(config.get(key), Mapping)]


def masked_settings(value: Any, *, is_below_secret: bool = False) -> Any:
    """As `masked`, and also by place: there a secret is masked however short or ordinary it is."""
    if isinstance(value, Mapping):
        result = {}
        for key, item in value.items():
            below = is_below_secret or is_secret(key)
            result[key] = masked(item) if _is_prose(key, item) else masked_settings(item, is_below_secret=below)
        return result
    if isinstance(value, list):
        in_command = set(_in_command(" ".join(map(str, value))))
        items = [masked_settings(item, is_below_secret=is_below_secret) for item in value]
        return [MASK if str(item) in in_command else safe for item, safe in zip(value, items, strict=True)]
    if is_below_secret and _could_be_secret(value):
        return MASK
    if not isinstance(value, str):
        return value
    value = _URL_PASSWORD.sub(lambda found: found[0].replace(f":{found[1]}@", f":{MASK}@"), value)
    for secret in _longest_first([*credentials_in(value), *_in_command(value)]):
        value = value.replace(secret, MASK)
    return masked(value)


@lru_cache(maxsize=4096)
def is_secret(key: object) -> bool:
    return _SECRET_KEY.search(str(key)) is not None


def looks_generated(value: str) -> bool:
    """Whether a value that no name marks could still be a credential."""
    if len(value) < _SHORTEST or _WORD.fullmatch(value) or re.search(r"[^!-~]|[{|]|://|^[\d.]+$", value):
        return False
    return not all(map(_READABLE.fullmatch, re.split(r"[-_./:,+\[\]]", value))) and not os.path.lexists(value)


def secrets_in(values: Any) -> set[str]:
    """The secrets among settings or environment variables."""
    found = set(_find(values, is_below_secret=False, in_commands=True))
    found |= {unquote(secret) for secret in found}
    return {secret for secret in found if _is_maskable(secret) and not os.path.lexists(secret)}


def secrets_in_row(row: Any) -> set[str]:
    """An ordinary word, such as a game's secret word, does not count."""
    found = _find(row, is_below_secret=False, in_commands=False)
    return {secret for secret in found if _is_maskable(secret) and not _WORD.fullmatch(secret)}


def _find(value: Any, *, is_below_secret: bool, in_commands: bool) -> Iterator[str]:
    if isinstance(value, str):
        if is_below_secret:
            yield value
            yield from _PART.findall(value)
        if in_commands:
            yield from credentials_in(value)
            yield from _in_command(value)
        elif value.startswith(("http", "postgres", "mysql", "redis", "mongodb")):
            yield from credentials_in(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            # Such as `serper_key`, where `sort_key` has a value that can be read.
            if in_commands and isinstance(item, str) and _ANY_KEY.search(str(key)) and looks_generated(item):
                yield item
            if not _is_prose(key, item):
                yield from _find(item, is_below_secret=is_below_secret or is_secret(key), in_commands=in_commands)
    elif isinstance(value, list | tuple):
        if in_commands:
            yield from _in_command(" ".join(item for item in value if isinstance(item, str)))
        for item in value:
            yield from _find(item, is_below_secret=is_below_secret, in_commands=in_commands)


def credentials_in(text: str) -> Iterator[str]:
    """Passwords and keys in URLs, bearer tokens, and keys with a known issuer's prefix."""
    found = [secret for pattern in (_URL_PASSWORD, _BEARER) for secret in pattern.findall(text)]
    found += filter(looks_generated, _ISSUED.findall(text))  # A folder may be called `hf_llama3_8b_instruct`.
    found += [value for name, value in _PARAMETER.findall(text) if is_secret(name) or _SECRET_PARAMETER.search(name)]
    return (secret for secret in found if _is_maskable(secret))


def _in_command(text: str) -> Iterator[str]:
    pairs = (pair for pattern in (_FLAG, _ASSIGNMENT, _HEADER) for pair in pattern.findall(text))
    return (value for name, value in pairs if is_secret(name) or name == "key")


def _is_prose(key: object, value: object) -> bool:
    return isinstance(value, str) and not is_secret(key) and _PROSE_KEY.search(str(key)) is not None


def _could_be_secret(value: object) -> bool:
    """The values of `eos_token` and `reward_per_token` are not secrets."""
    if isinstance(value, str):
        return not _SPECIAL_TOKEN.fullmatch(value)
    return type(value) is int and len(str(value)) >= _SHORTEST


def _is_maskable(secret: str) -> bool:
    return len(secret) >= _SHORTEST and _could_be_secret(secret) and MASK not in secret and "${" not in secret


def _mask(text: str, secrets: Iterable[str]) -> str:
    if len(text) < _SHORTEST:  # Most texts of an export are single tokens.
        return text
    for secret in secrets:
        if secret not in text:
            continue
        if secret.isdigit():  # Within a longer number, it is chance.
            text = re.sub(rf"(?<!\d)(?<!\d\.){secret}(?!\d)", MASK, text)
        else:
            text = text.replace(secret, MASK)
    return text


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        mapping = {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
        is_same = mapping.keys() == value.keys() and all(mapping[key] is item for key, item in value.items())
        return value if is_same else mapping
    if isinstance(value, list | tuple):
        items = [_map_texts(item, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple(items) if isinstance(value, tuple) else items
    return value
