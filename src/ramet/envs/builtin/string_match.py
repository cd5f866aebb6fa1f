"""Short answers, compared as text. Spelling may differ; a value, or a unit that both sides state, may not."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

from ramet.envs.base import Environment, Episode
from ramet.envs.builtin.base import closing_brace, required_text, unwrapped
from ramet.envs.builtin.settings import StringMatchSettings
from ramet.errors import BadInput
from ramet.records import Row, Score

_DRESS = re.compile(r"\\(?:boxed|text(?:bf|it|tt)?|math(?:rm|bf|it|sf|bb|cal)|emph|url)\s*\{([^{}]*)\}")
_SPELLINGS = (
    (r"\\[()\[\],;! ]|(?<!\\)\$(?!\d[^$]*$)", " "),
    (r"\\([$%])", r"\1"),
    (r"\^\{?\\circ\}?|\s?\bdegrees?\b", "°"),
    (r"\\pi\b", "π"),
    (r"\\sqrt\{(\w|\d+)\}", r"√\1"),
    ("\u2212", "-"),
)
_QUANTITY = re.compile(
    r"([$£€])? ?([-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,4})?) ?(%|°|cm|mm|km|m|kg)?"
)
_STATE_NAMES = (
    "al alabama,ak alaska,az arizona,ar arkansas,ca california,co colorado,ct connecticut,de delaware,"
    "dc district of columbia,fl florida,ga georgia,hi hawaii,id idaho,il illinois,in indiana,ia iowa,ks kansas,"
    "ky kentucky,la louisiana,me maine,md maryland,ma massachusetts,mi michigan,mn minnesota,ms mississippi,"
    "mo missouri,mt montana,ne nebraska,nv nevada,nh new hampshire,nj new jersey,nm new mexico,ny new york,"
    "nc north carolina,nd north dakota,oh ohio,ok oklahoma,or oregon,pa pennsylvania,ri rhode island,"
    "sc south carolina,sd south dakota,tn tennessee,tx texas,ut utah,vt vermont,va virginia,wa washington,"
    "wv west virginia,wi wisconsin,wy wyoming"
)
_STATES = {entry[3:]: entry[:2] for entry in _STATE_NAMES.split(",")}


class StringMatch(Environment):
    def __init__(self, settings: StringMatchSettings) -> None:
        self._tolerance = Decimal(str(settings.relative_tolerance))

    def check_row(self, row: Row) -> None:
        required_text(row, "expected_answer")
        if (row.get("extraction_mode") or "final_answer") not in _EXTRACTORS:
            raise BadInput(f"extraction_mode should be one of {list(_EXTRACTORS)}, not {row['extraction_mode']!r}")

    def score(self, episode: Episode) -> Score:
        row = episode.row
        expected = required_text(row, "expected_answer")
        found = _EXTRACTORS[row.get("extraction_mode") or "final_answer"](episode.answer) or None
        if found is None or str(row.get("case_sensitive")).lower() in ("true", "1"):
            right = found == expected
        else:
            right = _same(_plain(found), _plain(expected), self._tolerance)
        return Score(float(right), details={"expected_answer": expected, "extracted_answer": found})


def _closed_box(text: str) -> str | None:
    for rest in reversed(text.split("\\boxed{")[1:]):
        if (end := closing_brace(rest)) is not None:
            return unwrapped(rest[:end])
    return None


def _final_answer(text: str) -> str | None:
    *before, rest = re.split("(?i)answer[*_]{0,2}\\s*[:\uff1a][*_]{0,2}", text)
    line = rest.strip().partition("\n")[0].strip().rstrip(".").strip() if before else None
    return line or _closed_box(text)


_EXTRACTORS: dict[str, Callable[[str], str | None]] = {
    "final_answer": _final_answer,
    "boxed": _closed_box,
    "last_line": lambda text: text.strip().rpartition("\n")[2].strip(),
    "full_response": str.strip,
}


def _plain(text: str) -> str:
    # A superscript would otherwise become a digit, and 2³ equal 23.
    text = re.sub("[⁰¹²³⁴-⁹]+", lambda match: f"^{match[0]}", text)
    text = unicodedata.normalize("NFKC", text).strip()
    if len(text) > 2 and text[0] + text[-1] in ('""', "''", "“”"):
        text = text[1:-1]
    for _ in range(4):
        text = _DRESS.sub(r"\1", text)
    text = text.lower()
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    text = " ".join(text.split())
    bare = text.rstrip(".!?")
    factorial = bare[-1:].isdigit() and text[len(bare) :].startswith("!")
    return f"{bare}!" if factorial else bare or text


def _same(found: str, expected: str, tolerance: Decimal) -> bool:
    ours, theirs = _QUANTITY.fullmatch(found), _QUANTITY.fullmatch(expected)
    if not (ours and theirs):
        return found == expected or (bool(_listed(found)) and _listed(found) == _listed(expected))
    if len({unit for match in (ours, theirs) for unit in (match[1], match[3]) if unit}) > 1:
        return False
    value, target = (Decimal(match[2].replace(",", "")) for match in (ours, theirs))
    return value == target or (tolerance > 0 and abs(value - target) <= tolerance * abs(target))


def _listed(text: str) -> list[str]:
    """The words of a list, however its items are separated, with a US state as its postal code."""
    items = (item.strip() for item in re.split(r"[,;]|\band\b", text))
    return [word for item in items for word in _STATES.get(item, item).split()]
