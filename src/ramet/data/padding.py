"""A columnar table pads each row with nulls for the keys of all the others. This removes them from tools and calls."""

from typing import Any

from ramet.records import Row


def without_padding(row: Row, *, columnar: bool) -> Row:
    """A text file may have been exported from a table, so it loses the nulls that no JSON schema allows."""
    changed: Row = {}
    if isinstance(row.get("tools"), list):
        changed["tools"] = _schema(row["tools"], columnar)
    if isinstance(row.get("responses_create_params"), dict):
        changed["responses_create_params"] = without_padding(row["responses_create_params"], columnar=columnar)
    if columnar:
        for field in ("prompt", "messages", "conversation", "conversations", "input"):
            if isinstance(row.get(field), list):
                changed[field] = list(map(_message, row[field]))
    return row | changed


def _schema(value: Any, columnar: bool) -> Any:
    if isinstance(value, list):
        return [_schema(item, columnar) for item in value]
    if not isinstance(value, dict):
        return value
    cleaned: dict[str, Any] = {}
    for key, item in value.items():
        if key in ("properties", "$defs") and isinstance(item, dict):
            cleaned[key] = {name: _schema(each, columnar) for name, each in item.items() if each is not None}
        elif not columnar and key in ("default", "const", "enum", "examples"):
            cleaned[key] = item
        elif item is not None or (key == "default" and _may_be_null(value)):
            cleaned[key] = _schema(item, columnar)
        elif key in ("strict", "parameters") and "name" in value:
            cleaned[key] = None  # Gym demands these keys of a tool.
    if columnar and value.get("type") == "integer":
        return {key: _whole(item) for key, item in cleaned.items()}
    return cleaned


def _whole(value: Any) -> Any:
    """A column turns 1 into 1.0, if another row has a fraction in that place."""
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _may_be_null(schema: dict[str, Any]) -> bool:
    options = schema.get("anyOf")
    types = [each.get("type") for each in options if isinstance(each, dict)] if isinstance(options, list) else []
    return "null" in types or (isinstance(schema.get("type"), list) and "null" in schema["type"])


def _message(message: Any) -> Any:
    if isinstance(message, dict) and message.get("tool_calls"):
        return message | {"tool_calls": _without_nulls(message["tool_calls"])}
    return message


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
