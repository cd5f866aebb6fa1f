from typing import Any


def tagged_city(answer: str, row: dict[str, Any]) -> float:
    return float(answer.strip() == f"<city>{row['expected_answer']}</city>")
