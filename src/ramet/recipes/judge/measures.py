"""A measure of the judge recipe that knows nothing of the judge. It is reported, and never trained on."""

import re
from typing import Any

_PRAISE = re.compile(
    r"\b(amazing|awesome|beautiful|best|delightful|enjoyable|excellent|exciting|fantastic|fun|good|great|happy|lovely"
    r"|nice|perfect|pleasant|wonderful)\b"
)
_COMPLAINT = re.compile(
    r"\b(awful|bad|boring|disappointing|dreadful|dull|horrible|miserable|not|poor|sad|terrible|worst)\b"
)


def leaning(answer: str, row: dict[str, Any]) -> float:
    """1 if the answer has only words of praise, -1 if it has only complaints, and else 0."""
    return float(bool(_PRAISE.search(answer.lower())) - bool(_COMPLAINT.search(answer.lower())))
