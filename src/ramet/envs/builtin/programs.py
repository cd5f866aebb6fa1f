"""Python programs, graded by unit tests. Each test has its own sandbox, and its output is compared outside."""

import asyncio
import base64
import json
import re
import zlib
from decimal import Decimal, InvalidOperation

from ramet.chat.messages import mapping_of, unquoted
from ramet.envs.base import Episode
from ramet.envs.builtin.code_blocks import program_in
from ramet.envs.builtin.forms import Form
from ramet.envs.builtin.golds import same_json
from ramet.envs.builtin.sandbox import Sandbox
from ramet.envs.builtin.settings import CodeSettings
from ramet.envs.runner import Runner
from ramet.errors import BadInput
from ramet.records import Row, Score
from ramet.runtime.cores import usable_cores

# Gym's codes for a test that did not pass.
_WRONG, _TOO_SLOW, _CRASHED = -2, -3, -4
# Without leading zeros, since 011 and 11 are different strings of bits.
_NUMBER = re.compile(r"[-+]?(?!0\d)[0-9.]+(?:[eE][-+]?\d+)?")


class Code(Runner):
    has_grader_timeout = True

    def __init__(self, settings: CodeSettings) -> None:
        self._sandbox = Sandbox(settings)
        self._slots = asyncio.Semaphore(settings.num_processes or usable_cores())

    def check_row(self, row: Row) -> None:
        tests, function = _tests(row)
        if not function:
            return
        if not isinstance(function, str) or not function.isidentifier():
            raise BadInput(f"fn_name should be the name of a function, not {function!r:.60}")
        for given, expected in tests:
            for line in filter(str.strip, given.split("\n")):
                unquoted(line, "a line of an input of a test with fn_name")
            unquoted(expected, "an output of a test with fn_name")
            if "NaN" in expected and not _same_result(expected, expected):
                raise BadInput("an output of a test with fn_name holds NaN, which nothing equals")

    def forms(self, row: Row) -> list[Form]:
        return [Form.FENCE]

    async def score(self, episode: Episode) -> Score:
        tests, function = _tests(episode.row)
        results: list[bool | int] = []
        code = program_in(episode.answer, function)
        if code:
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


def _same_output(output: str, expected: str) -> bool:
    ours, theirs = ([line.strip() for line in text.strip().split("\n")] for text in (output, expected))
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def _same_line(ours: str, theirs: str) -> bool:
    words, expected = ours.split(), theirs.split()
    if ours == theirs or len(words) != len(expected):
        return ours == theirs
    return all(map(_same_number, words, expected))


def _same_number(ours: str, theirs: str) -> bool:
    if not (_NUMBER.fullmatch(ours) and _NUMBER.fullmatch(theirs)):
        return ours == theirs and ours.isdigit()
    try:
        return Decimal(ours) == Decimal(theirs)
    except InvalidOperation:
        return False


def _same_result(output: str, expected: str) -> bool:
    try:
        return same_json(json.loads(output), json.loads(expected), tolerance=1e-6)
    except (ValueError, RecursionError):
        return False
