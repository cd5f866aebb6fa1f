"""Multiple choice. An answer is one allowed letter; naming several is no answer."""

import re
import unicodedata
from collections.abc import Iterator
from typing import get_args

from ramet.chat.messages import mapping_of, unquoted
from ramet.envs.base import Episode
from ramet.envs.builtin.base import KillableGrader, folded, last_box, required_text, unwrapped
from ramet.envs.builtin.settings import GradingMode, McqaSettings
from ramet.errors import BadInput
from ramet.records import Row, Score

Options = dict[str, str]

# The first four letters as Arabic and Bengali exams write them.
_FOREIGN_LETTERS = str.maketrans(
    dict(zip("\u0623\u0628\u062c\u062f\u0985\u09ac\u09a1\u09a2", [" A", " B", " C", " D"] * 2, strict=True))
)
_CAPITAL = re.compile(r"(?<![\w\\])[A-Z](?![\w'])")
_LISTED = re.compile(r"(?<!\w)([a-z])(?:[\s)(*_.$]*(?:[/|&,;]|\bor\b|\band\b)[\s(*_$]*|\s+)(?=([a-z])(?!\w))", re.I)
_ALTERNATIVE = re.compile(r"\b(?i:or)\b[\s(*_$]*([A-Z])(?![\w'])")


class Mcqa(KillableGrader):
    grader = "mcqa:grade"

    def __init__(self, settings: McqaSettings) -> None:
        super().__init__(settings)
        self._mode = settings.grading_mode

    def check_row(self, row: Row) -> None:
        expected = required_text(row, "expected_answer")
        if len(expected) != 1 or not expected.isalpha():
            raise BadInput(f"expected_answer should be the letter of an option, not {expected!r:.60}")
        if not _options(row) and not _patterns(row):
            raise BadInput("options should be a list of objects from a letter to its text")
        if row.get("grading_mode") not in (None, "", *get_args(GradingMode)):
            raise BadInput(f"grading_mode should be one of {get_args(GradingMode)}, not {row['grading_mode']!r}")

    async def score(self, episode: Episode) -> Score:
        # Only a row's own pattern can run away.
        if _patterns(episode.row):
            return await self.grade(episode.answer, episode.row, self._mode)
        return grade(episode.answer, episode.row, self._mode)


def grade(text: str, row: Row, mode: str | None) -> Score:
    options, expected = _options(row), required_text(row, "expected_answer").upper()
    extract = _MODES[mode or row.get("grading_mode") or "strict_single_letter_boxed"]
    letter = _by_pattern(text, _patterns(row), options)
    if letter is None:
        letter = next((found for found in extract(text.strip(), options) if found in options), None)
    return Score(float(letter == expected), details={"expected_answer": expected, "extracted_answer": letter})


def _options(row: Row) -> Options:
    given = unquoted(row.get("options") or [], "options")
    entries = [entry for entry in (given if isinstance(given, list) else [given]) if isinstance(entry, dict)]
    pairs = (pair for entry in entries for pair in entry.items())
    return {
        key.upper(): folded(str(text)) for key, text in pairs if len(key) == 1 and key.isalpha() and text is not None
    }


def _patterns(row: Row) -> list[str]:
    patterns = mapping_of(row.get("template_metadata"), "template_metadata").get("output_regex") or []
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _in_latin(text: str) -> str:
    return unicodedata.normalize("NFKC", text.translate(_FOREIGN_LETTERS))


def _letter_or_text(text: str, options: Options) -> str | None:
    if len(text) == 1 and text.isalpha() and (text.upper() in options or not options):
        return text.upper()
    return next((letter for letter, option in options.items() if option and option == folded(text)), None)


def _by_pattern(text: str, patterns: list[str], options: Options) -> str | None:
    for pattern in patterns:
        try:
            matches = list(re.finditer(pattern, text, re.IGNORECASE))
        except re.error:
            continue
        if matches:
            found = next(filter(None, matches[-1].groups()), "" if matches[-1].groups() else matches[-1][0])
            if letter := _letter_or_text(_in_latin(found).strip(), options):
                return letter
    return None


def _strict(text: str, options: Options) -> Iterator[str | None]:
    box = unwrapped(last_box(text) or "")
    if len(letters := re.findall("[A-Za-z]", box)) == 1:
        yield letters[0]
    elif labelled := re.match(r"([A-Z])\s*[:).-](.*)", box, re.DOTALL):
        letter, label = labelled.groups()
        if not _hedges(label, letter, options):
            yield letter


def _hedges(text: str, letter: str, options: Options) -> bool:
    """Whether the text names another letter, and not as the option's own text does, such as "Both A and B"."""
    own = {word.upper() for word in re.findall(r"\b[a-z]\b", options.get(letter, ""))}
    return bool(set(_CAPITAL.findall(text)) & options.keys() - own - {letter})


def _lenient_boxed(text: str, options: Options) -> Iterator[str | None]:
    yield from _strict(text, options)
    box = unwrapped(last_box(text) or "")
    whole = {letter: rf"(?<![\w.-]){re.escape(option)}(?!\w|\.\d)" for letter, option in options.items() if option}
    named = [letter for letter, pattern in whole.items() if re.search(pattern, folded(box))]
    if len(named) == 1 and not _hedges(box, named[0], options):
        yield named[0]


def _after_colon(text: str, options: Options) -> Iterator[str | None]:
    if match := re.search(r"answer\s*:\s*(.*)", text, re.IGNORECASE):
        yield _letter_or_text(unwrapped(match[1]), options)


def _after_markdown_colon(text: str, options: Options) -> Iterator[str | None]:
    for rest in reversed(re.findall(r"answer[*_]{0,2}\s*:[*_]{0,2}\s*(.*)", text, re.IGNORECASE)):
        line = " ".join(_in_latin(rest).split()).strip(" `*_.,;:")
        pairs = ({first.upper(), second.upper()} for first, second in _LISTED.findall(line))
        offered = set(_CAPITAL.findall(line)) & options.keys() if _ALTERNATIVE.search(line) else set()
        if len(offered) > 1 or any(len(pair) == 2 and pair <= options.keys() for pair in pairs):
            return  # A final hedge is not made good by an earlier guess.
        first = re.match(r"([A-Za-z])(?![^\W_])", line)
        yield first[1].upper() if first else next(reversed(re.findall(r"(?<!\w)[A-Z](?!\w)", line)), None)


_MODES = {
    "strict_single_letter_boxed": _strict,
    "lenient_boxed": _lenient_boxed,
    "lenient_answer_colon": _after_colon,
    "lenient_answer_colon_md": _after_markdown_colon,
}
