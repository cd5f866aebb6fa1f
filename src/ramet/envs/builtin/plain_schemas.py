"""Tells quickly that a JSON Schema is valid in every draft from 6 on.

The metaschema takes milliseconds, which is hours for a million schemas. It still judges each one that fails here.
"""

import re
from collections.abc import Callable
from typing import Any

_TYPES = {"object", "array", "string", "number", "integer", "boolean", "null"}
# With the other keywords that start with `$`, these are left to the metaschema. Any further key is an annotation.
_RARE = {"dependencies", "dependentRequired"}


def is_plainly_valid(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return isinstance(schema, bool)
    return all(_RULES[key](value) if key in _RULES else _is_annotation(key) for key, value in schema.items())


def _is_annotation(key: str) -> bool:
    return key not in _RARE and (key == "$comment" or not key.startswith("$"))


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value) and len(set(value)) == len(value)


def _is_type(value: Any) -> bool:
    if isinstance(value, str):
        return value in _TYPES
    return _are_names(value) and bool(value) and _TYPES.issuperset(value)


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(value))
    except re.error:
        return False


def _is_enum(value: Any) -> bool:
    """Older metaschemas want its values distinct."""
    is_flat = isinstance(value, list) and not any(isinstance(each, dict | list) for each in value)
    return is_flat and 0 < len(value) == len(set(value))


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _are_schemas(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_plainly_valid, value))


def _are_named_schemas(value: Any) -> bool:
    return isinstance(value, dict) and all(map(is_plainly_valid, value.values()))


_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "required": _are_names,
    "enum": _is_enum,
    "pattern": _is_pattern,
    "properties $defs definitions dependentSchemas": _are_named_schemas,
    "patternProperties": lambda value: _are_named_schemas(value) and all(map(_is_pattern, value)),
    "allOf anyOf oneOf prefixItems": _are_schemas,
    "additionalProperties": lambda value: value == "false" or is_plainly_valid(value),
    "items additionalItems contains propertyNames not if then else": is_plainly_valid,
    "unevaluatedItems unevaluatedProperties contentSchema": is_plainly_valid,
    "title description format contentEncoding contentMediaType $ref $schema": lambda value: isinstance(value, str),
    "$id": lambda value: isinstance(value, str) and "#" not in value[:-1],
    "uniqueItems writeOnly": lambda value: isinstance(value, bool),
    "minimum maximum exclusiveMinimum exclusiveMaximum": lambda value: type(value) in (int, float),
    "multipleOf": lambda value: type(value) in (int, float) and value > 0,
    "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains": _is_count,
}
_RULES = {keyword: rule for keywords, rule in _KEYWORDS.items() for keyword in keywords.split()}
