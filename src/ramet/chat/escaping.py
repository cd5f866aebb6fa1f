"""Keeps a message's text from becoming control tokens.

Before a message goes through the template, a mark is put within each control token that its text spells. Encoding
takes the marks out, and spells those tokens in ordinary ones. The template's own tokens have no mark.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate, groupby
from typing import Any

from tokenizers import Tokenizer

_MARK = f"e{secrets.token_hex(8)}"
"""No text holds it, and no template's filter changes it."""


class Escaper:
    def __init__(self, tokens: Iterable[str] = ()) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self._tokens = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """The value with all text in it escaped."""
        if isinstance(value, str):
            return self._tokens.sub(lambda token: token[0][0] + _MARK + token[0][1:], value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value


def unescaped(text: str) -> str:
    return text.replace(_MARK, "")


def encode_escaped(tokenizer: Any, text: str) -> list[int]:
    pieces = text.split(_MARK)
    text = "".join(pieces)
    if len(pieces) == 1:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    marks = list(accumulate(map(len, pieces[:-1])))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    whole, spans = encoded["input_ids"], encoded["offset_mapping"]
    added = tokenizer.added_tokens_decoder

    def is_kept(index: int) -> bool:
        start, end = spans[index]
        return whole[index] in added and bisect_left(marks, start + 1) == bisect_left(marks, end + 1)

    # A tokenizer encodes each stretch between added tokens on its own, so only the marked stretches change.
    backend = tokenizer.backend_tokenizer
    ids: list[int] = []
    for are_kept, indices in groupby(range(len(whole)), is_kept):
        first, *rest = indices
        after = first + 1 + len(rest)
        if are_kept or added.keys().isdisjoint(whole[first:after]):
            ids += whole[first:after]
            continue
        # From its neighbours, since a token's own span may leave out its spaces.
        start = spans[first - 1][1] if first else 0
        end = spans[after][0] if after < len(whole) else len(text)
        for token in _encode_as_text(backend, text[start:end], is_first=first == 0):
            if token in added and token != tokenizer.unk_token_id:  # A unigram model may have it among its own pieces.
                ids += [id_ for char in added[token].content for id_ in _encode_as_text(backend, char, is_first=False)]
            else:
                ids.append(token)
    return ids


def _encode_as_text(backend: Any, text: str, *, is_first: bool) -> list[int]:
    plain = Tokenizer(backend.model)
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    if is_first:
        return list(plain.encode(text).ids)
    # Some tokenizers put a space before the start of a text, but not after an added token.
    plain.add_special_tokens([_MARK])
    return list(plain.encode(_MARK + text).ids[1:])
