"""What the built-in graders share."""

import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, ClassVar

from ramet.envs.base import Environment, Episode
from ramet.envs.builtin.settings import GraderSettings
from ramet.errors import BadInput, ConfigError
from ramet.fleet.workers import TimedOut, Workers
from ramet.records import Row, Score

_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)


class KillableGrader(Environment):
    """Grades in worker processes. A grader that runs away was given an absurd answer, which therefore gets 0."""

    grader: ClassVar[str]
    """A function in this package, as `module:name`, that returns a `Score`."""
    packages: ClassVar[tuple[str, ...]] = ()
    """What it imports from the `graders` extra."""

    _bounds_its_scoring = True

    def __init__(self, settings: GraderSettings) -> None:
        if missing := [name for name in self.packages if find_spec(name) is None]:
            raise ConfigError(f"needs Ramet's 'graders' extra, for {' and '.join(missing)}")
        self._workers = Workers(f"{__package__}.{self.grader}", settings.grader_timeout_s)

    async def score(self, episode: Episode) -> Score:
        return await self.grade(episode.answer, episode.row)

    async def grade(self, *arguments: Any) -> Score:
        try:
            score: Score = await self._workers(*arguments)
        except TimedOut:
            return Score(0.0, metrics={"grader_timeouts": 1}, details={"extracted_answer": None})
        return replace(score, metrics={**score.metrics, "grader_timeouts": 0})

    async def close(self) -> None:
        await self._workers.close()


def required_text(row: Row, name: str) -> str:
    """A field that must say something. A number counts, since JSON and tables differ in whether they quote it."""
    value = row.get(name)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise BadInput(f"{name} should be some text, not {value!r:.60}")
    return str(value).strip()


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{`, or None if there is none or it never closes."""
    _, found, rest = text.rpartition("\\boxed{")
    end = closing_brace(rest) if found else None
    return None if end is None else rest[:end]


def closing_brace(text: str) -> int | None:
    """Where a brace that was opened just before the text closes."""
    depth = 1
    for match in _BRACES.finditer(text):
        if not (depth := depth + {"{": 1, "}": -1}.get(match[0], 0)):
            return match.start()
    return None


def unwrapped(text: str) -> str:
    """Without any `\\text{...}` around the whole."""
    for _ in range(8):
        text = text.strip()
        if not text.startswith("\\text{") or closing_brace(text[6:]) != len(text) - 7:
            break
        text = text[6:-1]
    return text.strip()


def folded(text: str) -> str:
    return " ".join(text.lower().split())
