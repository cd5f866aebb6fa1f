"""Instruction following. A check that is unknown, or lacks an argument, is an error of the row and never a 0."""

import inspect
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any

from ramet.chat.messages import mapping_of, unquoted
from ramet.envs.builtin.base import KillableGrader
from ramet.envs.builtin.instruction_checks import CHECKS, RELATIONS
from ramet.errors import BadInput
from ramet.records import Row, Score


class InstructionFollowing(KillableGrader):
    grader = "instructions:grade"
    packages = ("langdetect",)

    def check_row(self, row: Row) -> None:
        _instructions(row)


def grade(text: str, row: Row) -> Score:
    instructions, mode = _instructions(row)
    followed = [bool(text.strip()) and CHECKS[name](text, **arguments) for name, arguments in instructions]
    share = sum(followed) / len(followed)
    return Score(
        share if mode == "fraction" else float(all(followed)),
        metrics={"follow_all_instructions": all(followed), "followed_share": share},
        details={"follow_instruction_list": followed},
    )


def _instructions(row: Row) -> tuple[list[tuple[str, dict[str, Any]]], str]:
    nested = mapping_of(row.get("verifier_metadata"), "verifier_metadata")
    fields = row | {key: value for key, value in nested.items() if value is not None}
    names, arguments = (unquoted(fields.get(key), key) for key in ("instruction_id_list", "kwargs"))
    if not (isinstance(names, list) and isinstance(arguments, list) and 0 < len(names) == len(arguments)):
        raise BadInput("instruction_id_list and kwargs should be lists of the same length, and not empty")
    mode = fields.get("grading_mode") or "binary"
    if mode not in ("binary", "fraction"):
        raise BadInput(f"grading_mode should be binary or fraction, not {mode!r}")
    return [(name, _arguments(name, given or {})) for name, given in zip(names, arguments, strict=True)], mode


def _arguments(name: str, given: dict[str, Any]) -> dict[str, Any]:
    if name not in CHECKS:
        raise BadInput(f"there is no check {name!r}; the nearest is {get_close_matches(str(name), CHECKS, 1, 0)[0]!r}")
    arguments = {}
    for parameter in _parameters(name):
        value = given.get(parameter.name)
        # A column with gaps holds its whole numbers as floats.
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        kind = getattr(parameter.annotation, "__origin__", parameter.annotation)
        if not isinstance(value, kind) or not _is_valid(parameter.name, value):
            raise BadInput(f"the check {name} needs a valid {parameter.name}, not {value!r:.60}")
        arguments[parameter.name] = value
    if _is_impossible(arguments):
        raise BadInput(f"no reply can pass the check {name} with {arguments}")
    return arguments


@cache
def _parameters(name: str) -> list[inspect.Parameter]:
    return list(inspect.signature(CHECKS[name]).parameters.values())[1:]


@cache
def _languages() -> set[str]:
    return {profile.name for profile in files("langdetect").joinpath("profiles").iterdir()}


def _is_valid(parameter: str, value: Any) -> bool:
    if parameter.endswith("relation"):
        return value in RELATIONS
    if parameter == "language":
        return value in _languages() or value == "zh"
    if isinstance(value, int):
        return value >= 0
    words = value if isinstance(value, list) else [value]
    return all(isinstance(word, str) and word.strip() for word in words)


def _is_impossible(arguments: dict[str, Any]) -> bool:
    if "nth_paragraph" in arguments:
        return not 0 < arguments["nth_paragraph"] <= arguments["num_paragraphs"]
    is_bound = any(name.endswith("relation") and value == "less than" for name, value in arguments.items())
    return is_bound and 0 in arguments.values()
