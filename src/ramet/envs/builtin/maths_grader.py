"""Compares two pieces of LaTeX, in a worker process.

`math-verify` parses them and judges their form, but it rounds. So numbers are compared here, exactly, with a decimal
standing for the fraction that it spells.
"""

import re
import sys
from typing import Any

import sympy
from math_verify import verify
from sympy.core.evalf import PrecisionExhausted

from ramet.envs.builtin.maths_notation import bare, units_differ, value_and_unit
from ramet.envs.builtin.maths_parser import parsed
from ramet.records import Score

_DIGITS = 10_000
_UNORDERED = (sympy.FiniteSet, sympy.Union, sympy.And, sympy.Or)
# The parser would read a word as a product, a time as a ratio, and a number in another base without its base.
_LITERAL = re.compile(r"[A-Za-z]{4,}|\d{1,2}:\d\d|\d\w*_\{?\d+\}?")
_FRACTION = re.compile(r"(?:[-+\d.,/(){} ]|\\[dt]?frac){1,40}")

sys.set_int_max_str_digits(0)


def grade(answer: str, expected: str) -> Score:
    """`details["undecided"]` is set for a wrong answer that is not plainly another number."""
    answer, our_unit = value_and_unit(answer)
    expected, their_unit = value_and_unit(expected)
    other_unit = units_differ(our_unit, their_unit)
    if answer.split() == expected.split() and not other_unit:
        return Score(1.0, details={"extracted_answer": _shown(answer), "undecided": False})
    ours, theirs = parsed(answer), parsed(expected)
    literal = _LITERAL.fullmatch(expected) is not None
    numbers = all(_is_number(value) for value in (ours, theirs)) and not other_unit and not literal
    if other_unit or literal or theirs is None:
        right = not other_unit and bare(answer) == bare(expected)
    elif isinstance(theirs, sympy.FiniteSet) and len(set(_items(expected))) < len(_items(expected)):
        right = _items(answer) == _items(expected)  # As a set, the list would lose its repeats.
    elif ours is None:
        right = False
    elif numbers and "%" not in answer + expected:
        right = not _differ(ours, theirs)
    else:
        right = verify(theirs, ours, timeout_seconds=None) and not all(
            _some_part_differs(first, second) for first, second in _readings(ours, theirs)
        )
    details = {"extracted_answer": _shown(answer), "undecided": not right and not numbers}
    return Score(float(right), details=details)


def _items(latex: str) -> list[str]:
    """The sorted items of a list of plain values. Anything with brackets has none."""
    return [] if re.search(r"[(\[]", latex) else sorted(bare(latex).replace("\\", "").split(","))


def _shown(written: str) -> str:
    """The same text for the same fraction, so that votes for it add up."""
    value = parsed(written) if _FRACTION.fullmatch(written) else None
    exact = _exact(value) if _is_number(value) else None
    return str(exact) if isinstance(exact, sympy.Rational) else written


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and bool(value.is_number)


def _readings(ours: Any, theirs: Any) -> list[tuple[Any, Any]]:
    """10% is a tenth, but also answers a question that asks for a percentage as 10."""

    def as_count(value: Any) -> Any:
        return value.replace(sympy.UnevaluatedExpr, lambda _: sympy.S.One) if isinstance(value, sympy.Expr) else value

    return [(ours, theirs), (as_count(ours), as_count(theirs))]


def _exact(value: Any) -> Any:
    return value.xreplace({number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}).doit()


def _differ(first: Any, second: Any) -> bool:
    """Whether two expressions are shown to differ, at one arbitrary point if they have variables."""
    first, second = _exact(first), _exact(second)
    if first == second:
        return False
    difference = first - second
    names = sorted({symbol.name.lower() for symbol in difference.free_symbols})
    point = {each: sympy.Rational(7 + 4 * names.index(each.name.lower()), 3) for each in difference.free_symbols}
    difference = difference.subs(point)
    try:
        return bool(difference.evalf(15, maxn=_DIGITS, strict=True) != 0)
    except PrecisionExhausted:
        return False


def _parts(value: Any) -> list[Any]:
    """The expressions inside a set, tuple, interval, matrix or solved relation."""
    if isinstance(value, sympy.MatrixBase):
        return list(value)
    if isinstance(value, sympy.Rel):
        sides = [side for side in value.args if not side.is_Symbol]
        return _parts(sides[0]) if len(sides) == 1 else []
    if isinstance(value, sympy.Expr):
        return [value] if value.is_finite is not False and not value.is_Symbol else []
    return [part for argument in getattr(value, "args", ()) for part in _parts(argument)]


def _some_part_differs(first: Any, second: Any) -> bool:
    ours, theirs = _parts(first), _parts(second)
    if not ours or not theirs:
        return False
    if len(ours) == len(theirs) and not isinstance(first, _UNORDERED) and not isinstance(second, _UNORDERED):
        return any(map(_differ, ours, theirs))
    sides = ((ours, theirs), (theirs, ours))
    return any(all(_differ(part, other) for other in others) for parts, others in sides for part in parts)


grade("1", "\\frac{2}{2}")  # Builds the parser, which should not count against an answer's deadline.
