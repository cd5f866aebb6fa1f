"""Short answers, compared as text. Spelling may differ; a value, or a unit that both sides state, may not."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

from ramet.envs.base import Episode
from ramet.envs.builtin.forms import Form
from ramet.envs.builtin.golds import marked_answer, required_text
from ramet.envs.builtin.markup import first_line, last_box, unwrapped
from ramet.envs.builtin.settings import StringMatchSettings
from ramet.envs.runner import Runner
from ramet.errors import BadInput
from ramet.records import Row, Score

_STYLING = re.compile(r"\\(?:boxed|fbox|text(?:bf|it|tt)?|math(?:rm|bf|it|sf|bb|cal)|emph|url)\s*\{([^{}]*)\}")
_SPELLINGS = (
    (r"\\[()\[\],;! ]|(?<!\\)\$(?!\d[^$]*$)", " "),
    (r"\\([$%])", r"\1"),
    (r"\^\{?\\circ\}?|\s?\bdegrees?\b", "°"),
    (r"\\pi\b", "π"),
    (r"\\sqrt\{(\w|\d+)\}", r"√\1"),
    ("\u2212", "-"),
    ("\u2019", "'"),
    (r"(?<=\d)\{,\}(?=\d)", ","),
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


class StringMatch(Runner):
    def __init__(self, settings: StringMatchSettings) -> None:
        self._tolerance = Decimal(str(settings.relative_tolerance))

    def check_row(self, row: Row) -> None:
        gold = _gold(row)
        mode = _mode(row)
        if mode not in _EXTRACTORS:
            raise BadInput(f"extraction_mode should be one of {list(_EXTRACTORS)}, not {mode!r}")
        reply = {"final_answer": f"Answer: {gold}", "boxed": f"\\boxed{{{gold}}}"}.get(mode, gold)
        found = _EXTRACTORS[mode](reply)
        if not self._is_right(found, gold, row):
            raise BadInput(f"extraction_mode {mode} reads the expected_answer {gold!r:.60} as {found!r:.60}")

    def forms(self, row: Row) -> list[Form]:
        return {"final_answer": [Form.COLON, Form.BOX], "boxed": [Form.BOX]}.get(_mode(row), [Form.BARE, Form.BOX])

    def score(self, episode: Episode) -> Score:
        row = episode.row
        gold = _gold(row)
        found = _EXTRACTORS[_mode(row)](episode.answer) or None
        right = self._is_right(found, gold, row)
        return Score(float(right), details={"expected_answer": gold, "extracted_answer": found})

    def _is_right(self, found: str | None, gold: str, row: Row) -> bool:
        if not found or found == gold:
            return bool(found)
        if str(row.get("case_sensitive")).lower() in ("true", "1", "1.0"):
            # The line of a final answer has lost its full stop.
            return _mode(row) == "final_answer" and found == gold.rstrip(".")
        return _same(_plain(found), _plain(gold), self._tolerance)


def _mode(row: Row) -> str:
    return row.get("extraction_mode") or "final_answer"


def _gold(row: Row) -> str:
    text = required_text(row, "expected_answer")
    return text if _mode(row) == "full_response" else marked_answer(text) or text


def _closed_box(text: str) -> str | None:
    return unwrapped(last_box(text, skip_unclosed=True) or "")


def _final_answer(text: str) -> str | None:
    *before, rest = re.split("(?i)answer[*_]{0,2}\\s*[:\uff1a][*_]{0,2}", text)
    line = first_line(rest).rstrip(".").strip() if before else ""
    if line.endswith("**"):  # The answer is in bold, alone or with its label.
        line = line.removeprefix("**").removesuffix("**").rstrip(".").strip()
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
    emphasised = re.fullmatch(r"(\*\*?|`)([^*`]+)\1\.?", text)
    if emphasised:
        text = emphasised[2]
    if len(text) > 2 and text[0] + text[-1] in ('""', "''", "“”", "«»"):
        text = text[1:-1]
    text = re.sub(r"(?<!\d)\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    for _ in range(4):
        text = _STYLING.sub(r"\1", text)
    text = text.lower()
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    text = " ".join(text.split())
    bare = text.rstrip(".!?。")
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
