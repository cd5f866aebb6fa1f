"""What GenRM adds to the judge's scores: bonuses for brevity, and terms for length and decoration."""

import re
from collections.abc import Sequence

from ramet.judges.base import Response
from ramet.judges.settings import GenrmSettings
from ramet.rewards.group import lowness, top_scorers

_CODE = re.compile(r"```.*?```", re.DOTALL)
_DECORATIONS = (
    re.compile(r"^#{1,6}\s", re.MULTILINE),
    re.compile(r"^[^\S\n]*+(?:\d++\.|[-*+])\s", re.MULTILINE),
    re.compile(r"\*\*[^*\n]+\*\*|__[^_\n]+__"),
    # The blocks of symbols and pictographs alone. Chinese, Japanese and Korean script lie between them.
    re.compile("[\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001f64f\U0001f680-\U0001f6ff\U0001f900-\U0001faff]"),
)


def with_terms(settings: GenrmSettings, responses: Sequence[Response], scores: Sequence[float]) -> list[float]:
    rewards = list(scores)
    top = top_scorers(scores, settings.top_percentile)
    rivals = top if settings.bonus_rule == "shortest_of_top" else range(len(scores))
    reasoning, answer = _lengths(settings, responses)
    bonuses = ((settings.reasoning_bonus, reasoning, "reasoning"), (settings.answer_bonus, answer, "answer"))
    for bonus, lengths, part in bonuses:
        texts = [getattr(response, part).strip() for response in responses]
        shortest = min((index for index in rivals if lengths[index]), key=lengths.__getitem__, default=None)
        if shortest is not None and shortest in top:
            for index in top:
                rewards[index] += bonus * (texts[index] == texts[shortest])
    # Saying nothing must not be the way to be brief, or plain.
    densities = [decoration(response.answer) for response in responses]
    densities = [density if length else max(densities) for density, length in zip(densities, answer, strict=True)]
    terms = (
        (settings.group_reasoning_length_penalty_coeff, reasoning),
        (settings.group_answer_length_penalty_coeff, [length or max(answer) for length in answer]),
        (settings.group_style_penalty_coeff, densities),
    )
    for coefficient, values in terms:
        rewards = [reward + coefficient * weight for reward, weight in zip(rewards, lowness(values), strict=True)]
    return rewards


def decoration(answer: str) -> float:
    """Headings, list items, bold spans and emoji for each character outside code blocks."""
    prose = _CODE.sub("", answer)
    return sum(len(pattern.findall(prose)) for pattern in _DECORATIONS) / max(1, len(prose.strip()))


def _lengths(settings: GenrmSettings, responses: Sequence[Response]) -> tuple[list[float], list[float]]:
    """Of the reasoning, and of the answers. If one response's tokens are not known, all are counted in characters."""
    is_counted = all(each.num_tokens or not (each.reasoning + each.answer).strip() for each in responses)
    reasoning, answer = [], []
    for response in responses:
        sizes = len(response.reasoning.strip()), len(response.answer.strip())
        unit = response.num_tokens / max(1, sum(sizes)) if settings.length_type == "tokens" and is_counted else 1
        reasoning.append(round(unit * sizes[0], 6))
        answer.append(round(unit * sizes[1], 6))
    return reasoning, answer
