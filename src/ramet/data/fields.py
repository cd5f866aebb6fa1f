"""Reaches a row's values by their paths, such as `final_answer.0` or `messages.-1.content`."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ramet.chat.messages import unquoted
from ramet.errors import BadInput
from ramet.records import Row


def with_columns(row: Any, columns: Mapping[str, str]) -> Row:
    if not isinstance(row, dict):
        raise BadInput(f"a row should be an object with fields, not {type(row).__name__}")
    return row | {field: value_at(row, path) for field, path in columns.items()} if columns else row


def value_at(row: Row, path: str) -> Any:
    if path in row:
        return row[path]
    reached, *keys = steps_of(path)
    if reached not in row:
        raise BadInput(f"no column {path!r}; the row has {list(row)}")
    value = row[reached]
    for key in keys:
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = structure_in(value, reached)
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", key) and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        else:
            raise BadInput(f"no column {path!r}; {reached} is {value!r:.80}")
        reached += f".{key}"
    return value


def structure_in(cell: str, field: str) -> Any:
    """A list or an object as JSON, or as Python spells it, which is how pandas writes one into a CSV file."""
    try:
        return unquoted(cell, field)
    except BadInput as not_json:
        if "'" not in cell:
            raise
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise not_json from not_json.__cause__


def steps_of(path: str) -> list[str]:
    """`choices[0]` is another way to write `choices.0`."""
    return re.sub(r"\[([^\[\]]+)\]", r".\1", path).split(".")


def as_text(value: Any) -> str:
    """For a prompt. A table has null for an empty cell, and pandas has NaN."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
