"""Reading a row's gold answer, and comparing with it."""

import math
import re
from array import array
from decimal import Decimal
from typing import Any

from ramet.errors import BadInput
from ramet.records import Row

_MARKED = re.compile(r"(?<!#)#### *(\S.*)(?:\nThe answer is.*)?\Z")
# As pandas, NumPy and spreadsheets write them. "Nan" is a name, and "None" and "N/A" can be answers.
_MISSING = {"nan", "-nan", "NaN", "NAN", "NaT", "<NA>", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}


def required_text(row: Row, name: str) -> str:
    """A field that must say something. A number counts, since JSON and tables differ in whether they quote it."""
    value = row.get(name)
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal) or not str(value).strip():
        raise BadInput(f"{name} should be some text, not {value!r:.60}")
    text = _as_typed(value) if isinstance(value, float) else str(value).strip()
    if text in _MISSING:
        raise BadInput(f"{name} is {text.replace('nan', 'NaN')}, which is how a table marks a missing value")
    return text


def _as_typed(number: float) -> str:
    """A column of 32-bit floats turns 0.1 into 0.10000000149011612."""
    text = str(number)
    short = float(f"{number:.6g}")
    if len(text) > 14 and array("f", [short])[0] == number:
        return str(short)
    return text


def marked_answer(solution: str) -> str | None:
    """What follows the `####` that ends a worked solution, as in GSM8K."""
    match = _MARKED.search(solution) if "####" in solution else None
    return match[1] if match else None


def same_json(ours: Any, gold: Any, tolerance: float = 0.0) -> bool:
    """Unlike in Python, true is not 1. Only a float is approximate, or a large whole number could be off by one."""
    if isinstance(ours, dict) and isinstance(gold, dict):
        return ours.keys() == gold.keys() and all(same_json(ours[key], gold[key], tolerance) for key in gold)
    if isinstance(ours, list) and isinstance(gold, list):
        return len(ours) == len(gold) and all(same_json(*pair, tolerance) for pair in zip(ours, gold, strict=True))
    if tolerance and isinstance(gold, float) and type(ours) in (int, float) and abs(ours) < 1e300:
        return math.isclose(ours, gold, rel_tol=tolerance, abs_tol=tolerance / 1000)
    return isinstance(ours, bool) == isinstance(gold, bool) and bool(ours == gold)
