"""Parses golds before the model loads, once for all that differ only in their digits.

Only arithmetic is judged. A gold with words or other notation may be beyond the parser and still be sound, as text.
"""

import re
from functools import lru_cache

from ramet.envs.builtin.maths_notation import has_adjacent_numbers, value_and_unit

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_COMMAND = re.compile(r"\\(?:[dt]?frac|sqrt|pi|cdot|times|infty|left|right)(?![A-Za-z])")
_ARITHMETIC = re.compile(r"(?:[-+*/^=.,(){}\[\] \d]|[A-Za-z](?![A-Za-z]))+")
# An ellipsis, numbered parts, a French interval, a one-sided limit, and signs or letters alone, as in "=" or "A+".
_OTHER_NOTATION = re.compile(r"\.\.|^[^(\[]*[)\]]|\[$|\^\{?[-+]\}?$|^[^\d\\]*$")
# The parser cannot be killed here, and its time grows fast with nesting.
_MAX_CHARACTERS = 80
_MAX_LEVELS = 6


def is_broken_formula(gold: str) -> bool:
    """Such as `\\frac{1}`, `5 +` or `(1, 2`."""
    if _NUMBER.fullmatch(gold) or len(gold) > _MAX_CHARACTERS:
        return False
    # Short numbers keep their length, which matters in `\frac12` and in `1,000`.
    shape = re.sub(r"\d{4,}", "1111", re.sub(r"\d", "1", gold))
    return _is_broken(shape) and _is_broken(gold)


@lru_cache(maxsize=1 << 17)
def _is_broken(gold: str) -> bool:
    value, _ = value_and_unit(gold)
    rest = _COMMAND.sub(" ", value)
    if not _ARITHMETIC.fullmatch(rest) or _OTHER_NOTATION.search(value) or has_adjacent_numbers(value):
        return False
    if sum(map(rest.count, "([{")) > _MAX_LEVELS or rest.count("^") > _MAX_LEVELS:
        return False
    from ramet.envs.builtin.maths_parser import parsed  # Slow, and rows of plain numbers never need it.

    return parsed(value) is None
