"""The worked examples in `tests/vectors`."""

import json
from pathlib import Path

import pytest


def cases(file, *, quirks=False):
    """Run a test on each case of the file: those that record a peer's fault, or all the others."""
    found = json.loads((Path(__file__).parent.parent / "vectors" / file).read_text(encoding="utf-8"))["cases"]
    chosen = [case for case in found if case["name"].startswith("quirk_") == quirks]
    return pytest.mark.parametrize(
        ("given", "expected"), [pytest.param(case["input"], case["expected"], id=case["name"]) for case in chosen]
    )
