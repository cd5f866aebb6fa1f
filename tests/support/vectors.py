"""The worked examples in `tests/vectors`."""

import json
from pathlib import Path

import pytest


def cases(file, *, quirks=False, better=None):
    """Run a test on each case of the file: those that record a peer's fault, or all the others.

    `better` gives, by name, what is expected in place of the fault. A case that it lacks expects None.
    """
    found = json.loads((Path(__file__).parent.parent / "vectors" / file).read_text(encoding="utf-8"))["cases"]
    chosen = [case for case in found if case["name"].startswith("quirk_") == quirks]
    return pytest.mark.parametrize(
        ("given", "expected"),
        [
            pytest.param(
                case["input"], case["expected"] if better is None else better.get(case["name"]), id=case["name"]
            )
            for case in chosen
        ],
    )
