"""Reads a row's JSON Schema, by the draft that it names."""

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from ramet.envs.builtin.plain_schemas import is_plainly_valid
from ramet.errors import BadInput

# The newest first.
_DRAFTS: dict[str, Any] = {
    "2020-12": jsonschema.Draft202012Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "07": jsonschema.Draft7Validator,
    "06": jsonschema.Draft6Validator,
    "04": jsonschema.Draft4Validator,
    "03": jsonschema.Draft3Validator,
}
_ANNOTATIONS = {"examples", "$comment", "readOnly", "deprecated"}
_COMPOSED = {"allOf", "anyOf", "oneOf", "$ref", "if", "extends", "dependencies", "dependentSchemas"}
_OPEN = {"patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"}


@lru_cache(maxsize=4096)
def validator_of(text: str, require_all: bool) -> Any:
    """Raises `BadInput` for a schema that is not valid, or that refers to what it does not hold."""
    schema = json.loads(text)
    draft = _draft(schema)
    dialect = draft.META_SCHEMA["$schema"]
    # With `$schema`, a reference to the root would lead back to the draft's own validator.
    schema = _closed({key: value for key, value in schema.items() if key != "$schema"}, require_all)
    if "$ref" in text:
        root = specification_with(dialect).create_resource(schema)
        _check_references(root, Registry().resolver_with_root(root))
    # An empty registry, or a reference to a URL would be fetched.
    return _amended(draft)(schema, registry=Registry())


def asks_nothing(validator: Any) -> bool:
    """Whether the schema's root has no keyword that a value could fail."""
    return bool(validator.schema.keys().isdisjoint(validator.VALIDATORS))


@cache
def _amended(draft: Any) -> Any:
    """Schemas that name no draft still use `dependencies`, which the newer ones would ignore."""
    keywords = {"dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"]} | draft.VALIDATORS
    if "multipleOf" in keywords:
        keywords["multipleOf"] = _multiple_of
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[jsonschema.ValidationError]:
    """In decimals, since 19.99 is no multiple of 0.01 as a float."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _draft(schema: dict[str, Any]) -> Any:
    """The one that it names, or else the newest in which it is valid."""
    named = re.search(r"json-schema\.org/draft[-/]([\d-]+)/", str(schema.get("$schema")))
    names = [named[1]] if named and named[1] in _DRAFTS else ["2020-12", "07", "04"]
    if names[0] not in ("04", "03") and is_plainly_valid(schema):
        return _DRAFTS[names[0]]
    problems = []
    for name in names:
        draft = _DRAFTS[name]
        checker = draft(draft.META_SCHEMA, format_checker=jsonschema.FormatChecker(["regex"]))
        error = next((error for error in checker.iter_errors(schema) if not _is_harmless(error)), None)
        if error is None:
            return draft
        problems.append(f"at {error.json_path}, {error.message:.150}")
    raise BadInput(f"schema_str is no valid JSON Schema of draft {names[0]}: {problems[0]}")


def _is_harmless(error: jsonschema.ValidationError) -> bool:
    """Slips of the schemas that models write, as in Gym's data, whose meaning is plain."""
    keyword = error.path[-1] if error.path else None
    return keyword in _ANNOTATIONS or (keyword == "additionalProperties" and error.instance == "false")


def _check_references(resource: Any, resolver: Any) -> None:
    reference = resource.contents.get("$ref") if isinstance(resource.contents, dict) else None
    if isinstance(reference, str) and "//json-schema.org/draft" not in reference:
        try:
            resolver.lookup(reference)
        except Unresolvable as error:
            raise BadInput(f"schema_str refers to {reference!r:.100}, which it does not hold") from error
    for part in resource.subresources():
        if isinstance(part.contents, dict):
            _check_references(part, resolver.in_subresource(part))


def _closed(schema: Any, require_all: bool) -> Any:
    """An object takes no property that its schema does not name, unless the schema says more about that."""
    if isinstance(schema, list):
        return [_closed(part, require_all) for part in schema]
    if not isinstance(schema, dict):
        return schema
    nested = schema.keys() & {"items", "prefixItems", "additionalProperties"}
    schema = schema | {key: _closed(schema[key], require_all) for key in nested}
    if schema.get("additionalProperties") == "false":
        schema["additionalProperties"] = False
    # A definition that `allOf` extends must stay open.
    keys = ("properties",) if "allOf" in str(schema) else ("properties", "$defs", "definitions")
    for key in keys:
        if isinstance(schema.get(key), dict):
            schema[key] = {name: _closed(part, require_all) for name, part in schema[key].items()}
    if isinstance(schema.get("properties"), dict):
        schema.setdefault("type", "object")
        if isinstance(schema.get("required"), list):
            schema["properties"] = {name: {} for name in schema["required"]} | schema["properties"]
        if not schema.keys() & (_COMPOSED | _OPEN):
            schema["additionalProperties"] = False
        if require_all:
            schema["required"] = list(schema["properties"])
    return schema
