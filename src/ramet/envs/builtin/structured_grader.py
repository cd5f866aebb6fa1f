"""Grades in a worker process. A broken schema or gold raises, since it is no fault of the answer."""

import csv
import io
import json
import tomllib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xmltodict
import yaml
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from ramet.chat.calls import INVALID_CALL
from ramet.chat.messages import mapping_of
from ramet.envs.builtin.golds import same_json
from ramet.envs.builtin.schemas import validator_of
from ramet.errors import BadInput
from ramet.records import Row, Score

_ROOT_TYPES = {"csv": {"array", "object"}, "toml": {"object"}, "xml": {"object"}}
_JSON_TYPES = {str: "string", bool: "boolean", type(None): "null"}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class _Wrong(Exception):
    """Its arguments are Gym's `error_type`, and a message."""


def grade(text: str, calls: list[dict[str, str]], row: Row, require_all: bool) -> Score:
    validator, golds = read_row(row, require_all)
    schema = validator.schema
    try:
        value = _payload(calls, row) if row.get("response_mode") == "tool_call" else _parsed(text, row, schema)
        error = next(validator.iter_errors(value), None)
        if error:
            raise _Wrong("validation_error", error.message)
        if golds and not any(same_json(value, gold) for gold in golds):
            raise _Wrong("wrong_value", "it fits the schema, but is not the row's expected_value")
        if not golds and _is_empty(value, schema, row):
            raise _Wrong("empty_response", "it holds none of what the schema describes")
    except _Wrong as wrong:
        return Score(0.0, details={"error_type": wrong.args[0], "error_message": wrong.args[1][:200]})
    return Score(1.0, details={"error_type": None, "error_message": None})


def read_row(row: Row, require_all: bool) -> tuple[Any, list[Any]]:
    """Its validator, and the valid readings of its `expected_value`. Raises `BadInput` if no reply could pass."""
    text = row["schema_str"]
    validator = validator_of(text if isinstance(text, str) else json.dumps(mapping_of(text, "schema_str")), require_all)
    kind = row.get("schema_type") or "json"
    allowed = _kinds(validator.schema)
    is_text = row.get("response_mode") != "tool_call"
    if is_text and kind in _ROOT_TYPES and allowed and _ROOT_TYPES[kind].isdisjoint(allowed):
        raise BadInput(f"a reply in {kind} cannot have the type {' or '.join(allowed)} that schema_str asks for")
    if row.get("expected_value") is None:
        return validator, []
    readings = _readings(row["expected_value"])
    golds = [value for value in readings if validator.is_valid(value)]
    if not golds:
        error = next(validator.iter_errors(readings[-1]))
        raise BadInput(f"expected_value does not fit schema_str: {error.message:.200}")
    return validator, golds


def _readings(expected: Any) -> list[Any]:
    """A table's cell holds it as JSON text."""
    readings = [json.loads(json.dumps(expected, default=str))]
    with suppress(TypeError, ValueError):
        readings.append(json.loads(expected))
    if not all(same_json(value, value) for value in readings):
        raise BadInput("expected_value holds NaN, which is how a table marks a missing value")
    return readings


def _is_empty(value: Any, schema: dict[str, Any], row: Row) -> bool:
    if value == []:
        return row.get("schema_type") == "csv"
    return value in ({}, [{}]) and "properties" in str(schema)


def _kinds(schema: dict[str, Any]) -> list[Any]:
    kinds = schema.get("type") or []
    return kinds if isinstance(kinds, list) else [kinds]


def _payload(calls: list[dict[str, str]], row: Row) -> Any:
    if len(calls) != 1:
        raise _Wrong("multiple_tool_calls" if calls else "missing_tool_call", f"there are {len(calls)} tool calls")
    (call,) = calls
    if call["name"] == INVALID_CALL:
        raise _Wrong("tool_arguments_parse_error", call["arguments"])
    if call["name"] != (row.get("tool_name") or call["name"]):
        raise _Wrong("wrong_tool_name", f"it calls {call['name']}")
    arguments = json.loads(call["arguments"])
    key = row.get("tool_payload_key")
    if key and key not in arguments:
        raise _Wrong("missing_tool_payload_key", f"the arguments have no {key}")
    return arguments[key] if key else arguments


def _parsed(text: str, row: Row, schema: dict[str, Any]) -> Any:
    if not text.strip():
        raise _Wrong("empty_response", "there is no text")
    kind = row.get("schema_type") or "json"
    try:
        # Through JSON, where dates are text and NaN is refused.
        value = json.loads(json.dumps(_PARSERS[kind](text.strip()), default=str, allow_nan=False))
    except Exception as error:
        raise _Wrong("parse_error", str(error)) from error
    if kind == "csv" and len(value) == 1 and _kinds(schema) == ["object"]:
        (value,) = value
    return _typed(value, schema, schema) if kind in ("xml", "csv") else value


_PARSERS: dict[str, Callable[[str], Any]] = {
    "json": json.loads,
    "yaml": yaml.safe_load,
    "toml": tomllib.loads,
    "xml": xmltodict.parse,
    "csv": lambda text: list(csv.DictReader(io.StringIO(text), strict=True)),
}


def _typed(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    """XML and CSV hold only text, so the schema says what it stands for."""
    if isinstance(schema, dict) and str(schema.get("$ref")).startswith("#/"):
        schema = Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(schema["$ref"]).contents
    if not isinstance(schema, dict):
        return value
    branches = schema.get("anyOf") or schema.get("oneOf")
    if branches and not schema.keys() & {"type", "properties"}:
        return _typed_by_branch(value, branches, root)
    kinds = _kinds(schema) or [_JSON_TYPES.get(type(each)) for each in schema.get("enum", [schema.get("const", 0)])]
    if value in (None, ""):
        blanks: dict[str, Any] = {"null": None, "string": "", "array": []}
        return next((blank for kind, blank in blanks.items() if kind in kinds), value)
    if "array" in kinds:
        item = schema["items"] if isinstance(schema.get("items"), dict) else {}
        if isinstance(value, dict) and len(value) == 1 and not value.keys() <= (item.get("properties") or {}).keys():
            (value,) = value.values()
        values = value if isinstance(value, list) else [value]
        return [_typed(each, item, root) for each in values]
    if isinstance(value, dict):
        return {key: _typed(each, (schema.get("properties") or {}).get(key), root) for key, each in value.items()}
    return _scalar(value, kinds) if isinstance(value, str) and "string" not in kinds else value


def _typed_by_branch(value: Any, branches: list[Any], root: dict[str, Any]) -> Any:
    """By the first branch that makes something of it. So an optional number is a number, or null if it is blank."""
    readings = [_typed(value, branch, root) for branch in branches]
    if value in (None, "") and any(isinstance(branch, dict) and "null" in _kinds(branch) for branch in branches):
        return None
    if isinstance(value, str) and any(isinstance(branch, dict) and "string" in _kinds(branch) for branch in branches):
        return value
    return next((reading for reading in readings if reading != value), value)


def _scalar(text: str, kinds: list[Any]) -> Any:
    if "boolean" in kinds and text.strip().lower() in _BOOLEANS:
        return _BOOLEANS[text.strip().lower()]
    try:
        number = json.loads(text, parse_constant=str)
    except ValueError:
        return text
    return number if type(number) in (int, float) else text
