"""A measure of the judge recipe that knows nothing of the judge. It is reported, and never trained on."""

from typing import Any


def leaning(answer: str, row: dict[str, Any]) -> float:
    """1 if the answer has only the row's word of praise, -1 if it has only its complaint, and else 0."""
    return float((row["praise"] in answer.lower()) - (row["complaint"] in answer.lower()))
