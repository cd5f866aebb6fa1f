import re
from typing import Any


def exact_word(answer: str, row: dict[str, Any]) -> float:
    """1 for the expected word alone, whatever its case and punctuation."""
    return float(re.findall(r"\w+", answer.lower()) == [row["expected_answer"].lower()])
