"""What GenRM adds to the judge's scores: bonuses for brevity, and terms for length and decoration."""

import re
from collections.abc import Sequence

from ramet.judges.base import Response
from ramet.judges.settings import GenrmSettings
from ramet.rewards.ranking import lowness, top_scorers

_CODE = re.compile(r"```.*?```", re.DOTALL)
_DECORATIONS = (
    re.compile(r"^#{1,6}\s", re.MULTILINE),
    re.compile(r"^[^\S\n]*+(?:\d++\.|[-*+])\s", re.MULTILINE),
    re.compile(r"\*\*[^*\n]+\*\*|__[^_\n]+__"),
    # The blocks of symbols and pictographs alone. Chinese, Japanese and Korean script lie between them.
    re.compile("[\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001f64f\U0001f680-\U0001f6ff\U0001f900-\U0001faff]"),
)


def with_terms(settings: GenrmSettings, responses: Sequence[Response], scores: Sequence[float]) -> list[float]:
    rewards, top = list(scores), top_scorers(scores, settings.top_percentile)
    reasoning, answer = _lengths(settings, responses)
    bonuses = ((settings.reasoning_bonus, reasoning, "reasoning"), (settings.answer_bonus, answer, "answer"))
    for bonus, lengths, part in bonuses:
        rivals = top if settings.bonus_rule == "shortest_of_top" else range(len(scores))
        texts = [getattr(response, part).strip() for response in responses]
        shortest = min((index for index in rivals if lengths[index]), key=lengths.__getitem__, default=None)
        for index in top if shortest is not None and shortest in top else ():
            rewards[index] += bonus * (texts[index] == texts[shortest or 0])
    # Saying nothing must not be the way to be brief, or plain.
    densities = [decoration(response.answer) for response in responses]
    terms = (
        (settings.group_reasoning_length_penalty_coeff, reasoning),
        (settings.group_answer_length_penalty_coeff, [length or max(answer) for length in answer]),
        (
            settings.group_style_penalty_coeff,
            [d if n else max(densities) for d, n in zip(densities, answer, strict=True)],
        ),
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
    characters = [(len(response.reasoning.strip()), len(response.answer.strip())) for response in responses]
    pairs = list(zip(responses, characters, strict=True))
    in_tokens = settings.length_type == "tokens" and all(response.num_tokens or not any(n) for response, n in pairs)
    units = [response.num_tokens / max(1, sum(n)) if in_tokens else 1 for response, n in pairs]
    reasoning, answer = (
        [round(unit * n[part], 6) for unit, n in zip(units, characters, strict=True)] for part in (0, 1)
    )
    return reasoning, answer
