"""The base class of every component's settings, and the field types that name files."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, field_serializer, field_validator
from pydantic_core import ErrorDetails

from ramet.records import PythonObject

Conflicts: TypeAlias = Iterator[tuple[str, str]]


class _Arguments(dict[str, Any]):
    """`args` with the objects themselves. `described` is what is saved of them."""

    described: dict[str, Any]


class Settings(BaseModel):
    """A frozen, strictly typed config section. A field's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid",
        defer_build=True,
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    named_section: ClassVar[type["Settings"] | None] = None
    """What any other key holds, in a section that takes names of the user's choice."""

    @field_validator("args", check_fields=False)
    @classmethod
    def _unwrap_objects(cls, args: Any) -> Any:
        if not any(isinstance(leaf, PythonObject) for _, leaf in flattened(args)):
            return args
        unwrapped = _Arguments(map_leaves(args, lambda leaf: leaf.value if isinstance(leaf, PythonObject) else leaf))
        unwrapped.described = map_leaves(args, lambda leaf: getattr(leaf, "description", leaf))
        return unwrapped

    @field_serializer("args", check_fields=False)
    def _describe_objects(self, args: Any) -> Any:
        return args.described if isinstance(args, _Arguments) else args

    def conflicts(self) -> Conflicts:
        """Yield (key, reason) for each value that the other values rule out."""
        yield from ()

    def changed(self, *names: str) -> list[str]:
        """Those of the fields whose value is not the default."""
        fields = type(self).model_fields
        return [name for name in names if getattr(self, name) != fields[name].get_default(call_default_factory=True)]

    def without_effect(self, condition: str, *names: str) -> Conflicts:
        """Refuse any change to the fields, because they do nothing under the condition."""
        return ((name, f"has no effect {condition}") for name in self.changed(*names))


def within(section: str, conflicts: Conflicts) -> Conflicts:
    return ((f"{section}.{key}", reason) for key, reason in conflicts)


class Anchored(str):
    """A config string that remembers which folder it is relative to, in case it turns out to be a path."""

    folder: Path

    @classmethod
    def at(cls, text: str, folder: Path) -> Self:
        anchored = cls(text)
        anchored.folder = folder
        return anchored


class Gone(str):
    """The path of a folder that is known to be gone, and may not be needed."""


def folder_of(value: object) -> Path:
    return value.folder if isinstance(value, Anchored) else Path.cwd()


def as_path(value: object) -> Path:
    if not isinstance(value, str | Path) or not value:
        raise ValueError(f"should be a path, not {value!r}")
    try:
        path = (folder_of(value) / Path(value).expanduser()).resolve()
        path.exists()
    except (OSError, RuntimeError) as error:
        raise ValueError(f"is no usable path: {error}") from error
    return path


def _file(value: object) -> Path:
    path = as_path(value)
    if not path.is_file():
        raise ValueError(f"{path} is a folder, not a file" if path.is_dir() else f"there is no file {path}")
    return path


def folder_or_hub_name(value: object) -> str:
    path = as_path(value)
    if path.is_dir() or isinstance(value, Gone):
        return str(path)
    if isinstance(value, Path) or str(value).startswith((".", "/", "~")):
        raise ValueError(f"there is no folder {path}")
    return str(value)


def code_reference(value: object) -> str:
    if isinstance(value, PythonObject):
        return value.reference
    module, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not module or not name.isidentifier():
        raise ValueError(f"should look like 'file.py:name' or 'package.module:name', not {value!r}")
    if module.endswith(".py"):
        module = str(_file(Anchored.at(module, folder_of(value))))
    return f"{module}:{name}"


def near_config(value: object) -> object:
    """A word that names a file beside its config becomes that file's path. Any other stays as it is."""
    if isinstance(value, str) and re.search(r"[./]", value) and os.access(folder_of(value) / value, os.F_OK):
        return str((folder_of(value) / value).absolute())  # Not resolved: a venv's interpreter is a link.
    return str(value) if isinstance(value, str | int | float) else value


def _url(value: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", value):
        raise ValueError("should look like http://host:port, with no password or query in it")
    return str(value).rstrip("/")


def _pattern(value: str) -> str:
    try:
        return str(re.compile(value).pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from error


def reason_of(error: ErrorDetails) -> str:
    """Pydantic's complaint, as the rest of a sentence that starts with the key."""
    match error["type"]:
        case "invalid_key" if isinstance(error["input"], bool):
            return "YAML reads a key such as no, yes, on or off as true or false, so put it in quotes"
        case "invalid_key":
            return "a number is no key; between { and }, a decimal comma makes one, so write 0.001 with a point"
        case "missing":
            return "is required"
        case "too_short" if not error["input"]:
            return "needs at least one entry"
        case "value_error":
            return str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"should be a mapping of keys to values, not {error['input']!r:.60}"
    return f"{error['msg'].removeprefix('Input ').removeprefix('String ')}, not {error['input']!r:.60}"


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested mappings and lists, with the function applied to everything else."""
    if isinstance(value, Mapping):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, function) for item in value]
    return function(value)


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list) and value:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in items:
            yield from flattened(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def unanchored(value: Any) -> Any:
    return map_leaves(value, lambda leaf: str(leaf) if isinstance(leaf, Anchored) else leaf)


AnyPath: TypeAlias = Annotated[Path, BeforeValidator(as_path)]
FilePath: TypeAlias = Annotated[Path, BeforeValidator(_file)]
FolderOrHubName: TypeAlias = Annotated[str, BeforeValidator(folder_or_hub_name)]
CodeReference: TypeAlias = Annotated[str, BeforeValidator(code_reference)]
Keywords: TypeAlias = Annotated[dict[str, Any], AfterValidator(unanchored)]
Url: TypeAlias = Annotated[str, AfterValidator(_url)]
Pattern: TypeAlias = Annotated[str, AfterValidator(_pattern)]
