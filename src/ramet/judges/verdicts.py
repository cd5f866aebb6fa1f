"""The two scales that a judge can answer on, and how its text is read.

`read` gives None if the text is malformed. Only the last verdict counts, and never a draft before it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from ramet.judges.settings import GenrmSettings

_ANSWER = re.compile(r"<answer>([^<]*)</answer>")
_JSON_TOKEN = re.compile(r'[{}]|"(?:\\.|[^"\\\n])*+"?')
_MIDDLE_RANKING = 3.5


@dataclass(frozen=True, slots=True)
class Verdict:
    rewards: tuple[float, float]
    """Of the response that was shown first, and of the other."""
    preference: float
    """1 for the first, -1 for the second, and in between for a judge that is not sure."""
    said: Mapping[str, float]


class SevenPoints:
    """1 says that the first response is far better, 4 that they are equal, and 7 that the second is far better."""

    def read(self, text: str) -> Verdict | None:
        found = _ANSWER.findall(text)
        point = found[-1].strip() if found else ""
        if not re.fullmatch(r"[1-7]", point):
            return None
        lead = 4 - int(point)
        return Verdict((lead, -lead), _sign(lead), {"score": int(point)})

    def of_preference(self, preference: float) -> Verdict:
        return Verdict((3 * preference, -3 * preference), preference, {"score": 4 - 3 * preference})


@dataclass(frozen=True, slots=True)
class ScoresAndRanking:
    """GenRM's: a score from 1 to 5 for each response, and a ranking from 1 to 6 that breaks a tie between them."""

    settings: GenrmSettings

    def read(self, text: str) -> Verdict | None:
        score, ranking = self.settings.default_score, self.settings.default_ranking
        defaults = {"score_1": score, "score_2": score, "ranking": ranking}
        objects = (each["overall"] if isinstance(each.get("overall"), dict) else each for each in _objects(text))
        found = [each for each in objects if each.keys() & defaults.keys()]
        if not found:
            return None
        values = [found[-1].get(key, default) for key, default in defaults.items()]
        try:
            first, second, ranking = map(float, values)
        except (TypeError, ValueError, OverflowError):
            return None
        sound = 1 <= first <= 5 and 1 <= second <= 5 and 1 <= ranking <= 6 and bool not in map(type, values)
        return self._verdict(first, second, ranking) if sound else None

    def of_preference(self, preference: float) -> Verdict:
        return self._verdict(3 + 2 * preference, 3 - 2 * preference, _MIDDLE_RANKING - 2.5 * preference, preference)

    def _verdict(self, first: float, second: float, ranking: float, preference: float | None = None) -> Verdict:
        rewards = tie_broken(first, second, ranking, self.settings.tiebreak_weight)
        said = {"score_1": first, "score_2": second, "ranking": ranking}
        return Verdict(rewards, _sign(rewards[0] - rewards[1]) if preference is None else preference, said)


Scale: TypeAlias = SevenPoints | ScoresAndRanking


def tie_broken(first: float, second: float, ranking: float, weight: float) -> tuple[float, float]:
    shift = weight * (_MIDDLE_RANKING - ranking) * (first == second)
    return first + shift, second - shift


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)


def _objects(text: str) -> Iterator[dict[str, Any]]:
    """The outermost pairs of braces that hold a JSON object. A brace that never closes is passed over."""
    opened: list[int] = []
    spans: list[tuple[int, int]] = []
    position = 0
    # Outside braces a quotation mark is prose, so the search there is for a brace alone.
    while token := _JSON_TOKEN.search(text, position if opened else max(position, text.find("{", position))):
        position = token.end()
        if token[0] == "{":
            opened.append(token.start())
        elif not opened:
            break
        elif token[0] == "}":
            start = opened.pop()
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, position))
    for start, end in spans:
        with suppress(ValueError, RecursionError):
            yield json.loads(text[start:end])
