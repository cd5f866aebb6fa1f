"""Python programs, graded by unit tests. Each test has a sandbox of its own, and its verdict is reached outside."""

import asyncio
import base64
import json
import math
import os
import zlib
from decimal import Decimal, InvalidOperation
from typing import Any

from ramet.chat.messages import mapping_of, unquoted
from ramet.envs.base import Environment, Episode
from ramet.envs.builtin.sandbox import Sandbox
from ramet.envs.builtin.settings import CodeSettings
from ramet.errors import BadInput
from ramet.records import Row, Score

# Gym's codes for a test that did not pass.
_WRONG, _TOO_SLOW, _CRASHED = -2, -3, -4


class Code(Environment):
    _bounds_its_scoring = True

    def __init__(self, settings: CodeSettings) -> None:
        self._sandbox = Sandbox(settings)
        self._slots = asyncio.Semaphore(settings.num_processes or os.cpu_count() or 1)

    def check_row(self, row: Row) -> None:
        tests, function = _tests(row)
        for _, expected in tests if function else ():
            unquoted(expected, "an output of a test with fn_name")

    async def score(self, episode: Episode) -> Score:
        tests, function = _tests(episode.row)
        results: list[bool | int] = []
        if code := _code(episode.answer):
            async with self._slots:
                for given, expected in tests:
                    results.append(await self._test(code, function, given, expected))
                    if results[-1] is not True:
                        break
        return Score(
            float(bool(results) and results[-1] is True),
            metrics={"grader_timeouts": _TOO_SLOW in results, "no_code": not code},
            details={"extracted_model_code": code, "result": results},
        )

    async def _test(self, code: str, function: str | None, given: str, expected: str) -> bool | int:
        run = await self._sandbox.run(code, given, function)
        if run.failed:
            return _TOO_SLOW if run.timed_out else _CRASHED
        return _same_result(run.output, expected) if function else _same_output(run.output, expected) or _WRONG


def _tests(row: Row) -> tuple[list[tuple[str, str]], str | None]:
    metadata = mapping_of(row.get("verifier_metadata"), "verifier_metadata")
    tests = mapping_of(metadata.get("unit_tests"), "verifier_metadata.unit_tests")
    if tests.get("packed"):
        tests = tests | json.loads(zlib.decompress(base64.b64decode(tests["packed"])))
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    lists = isinstance(inputs, list) and isinstance(outputs, list) and 0 < len(inputs) == len(outputs)
    if not lists or not all(isinstance(text, str) for text in tests["inputs"] + tests["outputs"]):
        raise BadInput("verifier_metadata.unit_tests should have as many texts in outputs as in inputs, and some")
    return list(zip(tests["inputs"], tests["outputs"], strict=True)), tests.get("fn_name")


def _code(text: str) -> str | None:
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if "```" in line]
    code = "\n".join(lines[fences[-2] + 1 : fences[-1]]) if len(fences) > 1 else ""
    return code if code.strip() else None


def _same_output(output: str, expected: str) -> bool:
    ours, theirs = ([line.strip() for line in text.strip().split("\n")] for text in (output, expected))
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def _same_line(ours: str, theirs: str) -> bool:
    try:
        return ours == theirs or list(map(Decimal, ours.split())) == list(map(Decimal, theirs.split()))
    except InvalidOperation:
        return False


def _same_result(output: str, expected: str) -> bool:
    theirs: Any = json.loads(expected)
    try:
        ours = json.loads(output)
    except (ValueError, RecursionError):
        return False
    # Only a float is approximate: a tolerance would let a large whole number be off by one.
    if isinstance(theirs, float) and type(ours) in (int, float) and abs(ours) < 1e300:
        return math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-9)
    return bool(ours == theirs)
