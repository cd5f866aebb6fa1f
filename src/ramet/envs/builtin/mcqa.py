"""Multiple choice. An answer is one allowed letter; naming several is no answer."""

import re
from typing import get_args

from ramet.chat.messages import mapping_of, unquoted
from ramet.envs.base import Episode
from ramet.envs.builtin.base import KillableGrader
from ramet.envs.builtin.forms import Form
from ramet.envs.builtin.golds import required_text
from ramet.envs.builtin.mcqa_letters import MODES, Options, by_pattern
from ramet.envs.builtin.settings import GradingMode, McqaSettings
from ramet.errors import BadInput
from ramet.records import Row, Score


class Mcqa(KillableGrader):
    grader = "mcqa:grade"
    settings: McqaSettings

    def check_row(self, row: Row) -> None:
        expected = required_text(row, "expected_answer")
        if len(expected) != 1 or not expected.isalpha():
            raise BadInput(f"expected_answer should be the letter of an option, not {expected!r:.60}")
        if not _options(row) and not _patterns(row):
            raise BadInput("options should be a list of objects from a letter to its text")
        if row.get("grading_mode") not in (None, "", *get_args(GradingMode)):
            raise BadInput(f"grading_mode should be one of {get_args(GradingMode)}, not {row['grading_mode']!r}")

    def check_gold(self, row: Row) -> None:
        options = _options(row)
        expected = required_text(row, "expected_answer").upper()
        if options and expected not in options:
            raise BadInput(f"expected_answer is {expected}, but the options are {', '.join(options)}")
        if not options:
            for pattern in _patterns(row):
                re.compile(pattern)  # Without options, no grading mode can replace a broken pattern.

    def forms(self, row: Row) -> list[Form]:
        if _patterns(row):
            return []
        return [Form.COLON] if "colon" in _mode(row, self.settings.grading_mode) else [Form.BOX]

    async def score(self, episode: Episode) -> Score:
        # Only a row's own pattern can hang.
        if _patterns(episode.row):
            return await self.grade(episode.answer, episode.row, self.settings.grading_mode)
        return grade(episode.answer, episode.row, self.settings.grading_mode)


def grade(text: str, row: Row, mode: str | None) -> Score:
    options = _options(row)
    expected = required_text(row, "expected_answer").upper()
    extract = MODES[_mode(row, mode)]
    letter = by_pattern(text, _patterns(row), options)
    if letter is None:
        letter = next((found for found in extract(text.strip(), options) if found in options), None)
    return Score(float(letter == expected), details={"expected_answer": expected, "extracted_answer": letter})


def _mode(row: Row, configured: str | None) -> str:
    return configured or row.get("grading_mode") or "strict_single_letter_boxed"


def _options(row: Row) -> Options:
    given = unquoted(row.get("options") or [], "options")
    entries = given if isinstance(given, list) else [given]
    pairs = (pair for entry in entries if isinstance(entry, dict) for pair in entry.items())
    return {key.upper(): str(text) for key, text in pairs if len(key) == 1 and key.isalpha() and text is not None}


def _patterns(row: Row) -> list[str]:
    patterns = mapping_of(row.get("template_metadata"), "template_metadata").get("output_regex") or []
    return [patterns] if isinstance(patterns, str) else list(patterns)
