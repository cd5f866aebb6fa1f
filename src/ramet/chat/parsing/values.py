"""An argument that is written without quotes, so that only the tool's schema tells text from a literal."""

import ast
import json
import warnings
from collections.abc import Iterator
from typing import Any

from ramet.records import Tool

_WORDS = {"true": True, "false": False, "null": None}
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    tuple: "array",
    dict: "object",
    type(None): "null",
}
_MAX_ALTERNATIVES = 256


def value_by_schema(text: str, tool: Tool | None, key: str) -> Any:
    """A literal if the schema allows its type, or allows no text. Otherwise the text itself."""
    try:
        value = literal(text)
    except ValueError:
        return text
    schemas = list(_schemas_of(tool["function"].get("parameters") if tool else None, key))
    types = {name for schema in schemas for name in _own_types(schema)}
    kind = _TYPE_NAMES.get(type(value), "string")
    if kind == "string" or any(text in _listed_values(schema) for schema in schemas):
        return text
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return value if is_allowed or "string" not in types else text


def literal(text: str) -> Any:
    """In JSON's spelling or in Python's, as templates write both. Raises `ValueError`."""
    text = text.strip()
    if text == "None" or text.lower() in _WORDS:
        return _WORDS.get(text.lower())
    try:
        return json.loads(text, strict=False, parse_constant=_not_a_number)
    except (ValueError, RecursionError):
        if not text.startswith(("[", "{")):
            raise ValueError("not a literal") from None
    return python_literal(python_expression(text))


def python_expression(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError, RecursionError) as error:
        raise ValueError("not an expression") from error


def python_literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_JsonWords().visit(node))
    except (TypeError, ArithmeticError, MemoryError, RecursionError) as error:
        raise ValueError("not a literal") from error


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def _not_a_number(word: str) -> None:
    raise ValueError(word)


def _schemas_of(parameters: Any, key: str) -> Iterator[dict[str, Any]]:
    """Every schema that constrains the argument."""
    for owner in _alternatives(parameters, parameters):
        properties = owner.get("properties")
        listed = properties.get(key) if isinstance(properties, dict) else None
        yield from _alternatives(owner.get("additionalProperties") if listed is None else listed, parameters)


def _own_types(schema: dict[str, Any]) -> Iterator[str]:
    stated = schema.get("type")
    names = stated if isinstance(stated, list) else [stated]
    for name in names:
        if isinstance(name, str):
            yield "string" if name == "str" else name
    if schema.get("nullable"):
        yield "null"
    yield from (_TYPE_NAMES.get(type(value), "string") for value in _listed_values(schema))


def _listed_values(schema: dict[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and all that it is composed of or refers to. The bound ends a cycle of references."""
    found: list[dict[str, Any]] = []
    waiting = [schema]
    while waiting and len(found) < _MAX_ALTERNATIVES:
        schema = waiting.pop(0)
        if isinstance(schema, dict):
            found.append(schema)
            waiting.append(referred_to(schema.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += schema[keyword] if isinstance(schema.get(keyword), list) else []
    return found


def referred_to(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root
