"""The text that a template writes around values, taken apart into atoms: tags, words and single characters."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import takewhile

NAME, CALL_ID = "qzname", "qzcallid"
"""Stand for any tool's name and any call's id, in a delimiter that repeats them."""
ANY_NAME = r"[\w.-]{1,128}"

TAG = r"<[^<>\n]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def tags(text: str) -> list[re.Match[str]]:
    return list(re.finditer(TAG, text))


def common_prefix(first: str, second: str) -> str:
    return "".join(_while_equal(atoms(first), atoms(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(reversed(_while_equal(reversed(atoms(first)), reversed(atoms(second)))))


@cache
def pattern(delimiter: str) -> re.Pattern[str]:
    """Matches the delimiter with any spacing between its atoms."""
    return re.compile(r"\s*".join(_atom_patterns(delimiter)))


def skip(delimiter: str, text: str, start: int) -> int | None:
    """Where the delimiter ends, if it comes next in the text."""
    found = _after_space(delimiter).match(text, start)
    return found.end() if found else None


def skip_closing(delimiter: str, text: str, start: int) -> int | None:
    """As `skip`, but the text may end within the delimiter, since a stop string may have taken the rest."""
    end = skip(delimiter, text, start)
    rest = text[start:].strip()
    if end is None and len(rest) <= len(delimiter):
        written = _without_spaces(rest)
        return len(text) if written == _without_spaces(delimiter)[: len(written)] else None
    return end


def skip_space(text: str, start: int) -> int:
    return skip("", text, start) or start


@cache
def _after_space(delimiter: str) -> re.Pattern[str]:
    return re.compile(rf"\s*+{pattern(delimiter).pattern}")


def _without_spaces(text: str) -> list[str]:
    return [atom for atom in atoms(text) if not atom.isspace()]


def _while_equal(first: Iterable[str], second: Iterable[str]) -> list[str]:
    return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _atom_patterns(delimiter: str) -> list[str]:
    patterns: list[str] = []
    for atom in _without_spaces(delimiter):
        if atom.startswith(CALL_ID) and patterns:
            # A model leaves out the id that its template adds, with the tag before it.
            patterns[-1] = rf"(?:{patterns[-1]}\s*{ANY_NAME})?"
        elif atom.isdecimal():
            patterns.append(r"\d{1,9}")  # A call's number.
        else:
            patterns.append(re.escape(atom).replace(NAME, ANY_NAME))
    return patterns
