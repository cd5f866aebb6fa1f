"""Compares two pieces of LaTeX, in a worker process.

`math-verify` parses them and judges their form, but it rounds. So numbers are compared here, exactly, with a decimal
standing for the fraction that it spells.
"""

import logging
import re
import sys
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy.core.evalf import PrecisionExhausted

from ramet.records import Score

_DIGITS = 10_000
_UNORDERED = (sympy.FiniteSet, sympy.Union, sympy.And, sympy.Or)
# The parser would read a word as a product, a time as a ratio, and a number in another base without its base.
_LITERAL = re.compile(r"[A-Za-z]{4,}|\d{1,2}:\d\d|\d\w*_\{?\d+\}?")
_MORE_THAN_A_UNIT = re.compile(r"(?<!\^)\d|^\(?or|illion|thousand|hundred|dozen")
# Left to itself, it takes trailing variables for units, and reads 3ab as 3.
_EXTRACTION = LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)

logging.getLogger("math_verify").setLevel(logging.ERROR)
sys.set_int_max_str_digits(0)


def grade(answer: str, expected: str) -> Score:
    """`details["undecided"]` is set for a wrong answer that is not plainly another number."""
    expected = re.sub(r"^\\\((.*)\\\)$", r"\1", expected, flags=re.DOTALL).strip()
    expected = re.sub(r"^\$+(.*?)\$+$", r"\1", expected, flags=re.DOTALL)
    (answer, our_unit), (expected, their_unit) = _with_unit_apart(answer), _with_unit_apart(expected)
    ours, theirs = _parsed(answer), _parsed(expected)
    literal = _LITERAL.fullmatch(expected) is not None
    units_differ = bool(our_unit and their_unit and our_unit != their_unit) or any(
        _MORE_THAN_A_UNIT.search(unit) for unit in {our_unit} ^ {their_unit}
    )
    numbers = all(_is_number(value) for value in (ours, theirs)) and not units_differ and not literal
    if units_differ or literal or answer.split() == expected.split():
        right = not units_differ and _bare(answer) == _bare(expected)
    elif ours is None or theirs is None:
        right = False
    elif numbers and "%" not in answer + expected:
        right = not _differ(ours, theirs)
    else:
        right = verify(theirs, ours, timeout_seconds=None) and not all(
            _some_part_differs(first, second) for first, second in _readings(ours, theirs)
        )
    details = {"extracted_answer": _shown(ours, answer), "undecided": not right and not numbers}
    return Score(float(right), details=details)


def _with_unit_apart(latex: str) -> tuple[str, str]:
    latex = re.sub(r"(?<=\d)(?:\\[,;! ]|[~ ])(?=\d{3}(?!\d))", "", latex.strip().removesuffix("."))
    value, *unit = re.split(r"(?=\\(?:text|mathrm|mbox)\{[^{}]*\}(?:\^\{?\d\}?)?$)", latex)
    value = re.sub(r"(?:\\[,;! ]|[~\s]){1,8}$", "", value)
    return (value, _bare(unit[0]).replace(".", "")) if unit and re.search(r"[\d}]$", value) else (latex, "")


def _bare(latex: str) -> str:
    return re.sub(r"\\(?:text|mathrm|mbox)|[\s{}]", "", latex).lower()


def _parsed(latex: str) -> Any:
    # The parser reads 1e-9 with Euler's number.
    latex = re.sub(r"^([-+]?[\d.]+)[eE]([-+]?\d+)$", r"\1 \\times 10^{\2}", latex.strip())
    found = parse(f"\\boxed{{{latex}}}", [_EXTRACTION], "no_fallback", "first_match", None)
    return found[0] if found else None


def _shown(value: Any, written: str) -> str:
    """The same text for the same fraction, so that votes for it add up."""
    exact = _exact(value) if _is_number(value) and len(written) < 40 and "^" not in written else None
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
