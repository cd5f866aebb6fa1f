"""The effort recipe's reward. It does not look at an answer's length: only shaping does."""

from typing import Any


def names_the_city(answer: str, row: dict[str, Any]) -> float:
    return float(row["city"] in answer)
