"""Parses LaTeX with `math-verify`, which takes a second to import."""

import logging
import re
from dataclasses import replace
from typing import Any

from math_verify import LatexExtractionConfig, parse

from ramet.envs.builtin.maths_notation import has_adjacent_numbers

# Left to itself, it takes trailing variables for units, and reads 3ab as 3.
_EXTRACTION = LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)

logging.getLogger("math_verify").setLevel(logging.ERROR)


def parsed(latex: str) -> Any:
    """A SymPy object, or None."""
    if has_adjacent_numbers(latex):
        return None
    # The parser reads 1e-9 with Euler's number.
    latex = re.sub(r"^([-+]?[\d.]+)[eE]([-+]?\d+)$", r"\1 \\times 10^{\2}", latex.strip())
    found = parse(f"\\boxed{{{latex}}}", [_EXTRACTION], "no_fallback", "first_match", None)
    return found[0] if found else None
