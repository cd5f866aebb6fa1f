"""Writes the config reference from the settings: `python -m ramet.config.reference > docs/config.md`."""

import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from ramet.config.keys import ANY_NAME, fields, section_of
from ramet.config.schema import SHARDING, Config
from ramet.data.settings import SourceSettings
from ramet.envs.builtin.settings import BUILT_IN

_INTRODUCTION = """# Config reference

`make docs` generates this page from the settings. [Running](running.md) explains inheritance, interpolation, overrides
and paths. A validation source takes the keys of `data.train`, apart from `weight` and `split_validation_size`.
"""

_NAMES = {int: "integer", float: "number", str: "text", bool: "boolean", Path: "path", NoneType: "null"}


def reference() -> str:
    tables: dict[str, list[str]] = {}
    options = (pair for name, (_, model) in BUILT_IN.items() for pair in fields(model, f"type: {name}."))
    for key, field in (*fields(Config), *fields(SHARDING, "env.nemo_gym."), *options):
        section, _, name = key.rpartition(".")
        if field.description and not section.startswith(f"data.validation.{ANY_NAME}"):
            cells = (f"`{name}`", _type(field.annotation), _default(field), " ".join(field.description.split()))
            tables.setdefault(section, []).append(f"| {' | '.join(cells)} |")
    parts = [_INTRODUCTION]
    for section, rows in tables.items():
        title = f"`{section}`" if section else "Top level"
        parts.append(
            "\n".join([f"## {title}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""])
        )
    return "\n".join(parts)


def _type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0])
    if origin in (Union, UnionType):
        return " or ".join(map(_type, arguments))
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is list:
        return "sources" if section_of(annotation) == (SourceSettings, False) else "list"
    return "mapping" if origin is dict or section_of(annotation) else _NAMES[annotation]


def _default(field: FieldInfo) -> str:
    return "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"


if __name__ == "__main__":
    print(reference(), end="")
