"""Finds where a value breaks a JSON Schema, for the keywords that agent frameworks write.

It decides whether a model is blamed, so a keyword that it does not know, or that is not well formed, passes. It needs
no extra, fetches no reference, and matches patterns in linear time, as the frameworks' own validator does.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from ramet.chat.parsing.values import referred_to

_MAX_VISITS = 20_000
"""Ends a cycle of references, and alternatives that multiply."""
_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
_NUMBER_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_BOUNDS: dict[type, dict[str, Callable[[Any, Any], Any]]] = {
    int: _NUMBER_BOUNDS,
    float: _NUMBER_BOUNDS,
    str: {"minLength": operator.ge, "maxLength": operator.le},
    list: {"minItems": operator.ge, "maxItems": operator.le},
    dict: {"minProperties": operator.ge, "maxProperties": operator.le},
}
_FORMATS = {
    "date": SchemaValidator(core_schema.date_schema()),
    "date-time": SchemaValidator(core_schema.datetime_schema()),
    "time": SchemaValidator(core_schema.time_schema()),
    "duration": SchemaValidator(core_schema.timedelta_schema()),
    "uuid": SchemaValidator(core_schema.uuid_schema()),
    "uri": SchemaValidator(core_schema.url_schema()),
}


def violation(value: Any, schema: Any) -> str | None:
    """The first place where the value breaks the schema, and the keyword that it breaks."""
    with suppress(RecursionError):
        return next(_Check(schema).violations(value, schema, "$"), None)
    return None


class _Check:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._visits = 0

    def violations(self, value: Any, schema: Any, path: str) -> Iterator[str]:
        self._visits += 1
        if schema is False:
            yield f"{path} is not allowed"
        if not isinstance(schema, dict) or self._visits > _MAX_VISITS or (value is None and schema.get("nullable")):
            return
        for keyword in _broken_keywords(value, schema):
            yield f"{path} breaks `{keyword}`"
        for part in (referred_to(schema.get("$ref"), self._root), *_part(schema, "allOf", list)):
            yield from self.violations(value, part, path)
        for keyword in ("anyOf", "oneOf"):
            parts = _part(schema, keyword, list)
            if parts and all(any(self.violations(value, part, path)) for part in parts):
                yield f"{path} breaks `{keyword}`"
        for key, item, part in _children(value, schema):
            yield from self.violations(item, part, f"{path}.{key!s:.60}")


def _part(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    """The keyword's value, or an empty one if it is not of that kind."""
    return schema[keyword] if isinstance(schema.get(keyword), kind) else kind()


def _children(value: Any, schema: dict[str, Any]) -> Iterator[tuple[int | str, Any, Any]]:
    """Each property or item, with its schema."""
    if isinstance(value, dict):
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        for key, item in value.items():
            yield key, item, _part(schema, "properties", dict).get(key, others)
    elif isinstance(value, list):
        first = _part(schema, "prefixItems", list)
        for index, item in enumerate(value):
            yield index, item, first[index] if index < len(first) else schema.get("items")


def _broken_keywords(value: Any, schema: dict[str, Any]) -> Iterator[str]:
    types = _part(schema, "type", list) or [schema.get("type")]
    if not any(_has_type(value, str(name)) for name in types):
        yield "type"
    if "const" in schema and value != schema["const"]:
        yield "const"
    if value not in (_part(schema, "enum", list) or [value]):
        yield "enum"
    if isinstance(value, dict) and any(str(key) not in value for key in _part(schema, "required", list)):
        yield "required"
    size = len(value) if isinstance(value, str | list | dict) else value
    for keyword, holds in _BOUNDS.get(type(value), {}).items():
        if type(schema.get(keyword)) in (int, float) and not holds(size, schema[keyword]):
            yield keyword
    if isinstance(value, str):
        if not _matches(value, _part(schema, "pattern", str)):
            yield "pattern"
        form = _FORMATS.get(_part(schema, "format", str))
        if form and not form.isinstance_python(value):
            yield "format"


def _has_type(value: Any, name: str) -> bool:
    is_whole = isinstance(value, float) and value.is_integer()
    return name not in _TYPES or type(value) in _TYPES[name] or (name == "integer" and is_whole)


def _matches(text: str, pattern: str) -> bool:
    try:
        return not pattern or SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(text)
    except SchemaError:
        return True
