"""The Python objects of the running commands' configs, under the references that stand for them.

An object is described by its kind and its name, and never by its `repr`, which may hold a secret.
"""

import inspect
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import count
from types import CellType, CodeType
from typing import Any

from ramet.records import PythonObject
from ramet.redaction import secrets_in

_PREFIX = "<python "
_held: list[PythonObject] = []


def is_object(value: object) -> bool:
    """Whether a config's value stands for an object that no other process could find."""
    return isinstance(value, str) and value.startswith(_PREFIX) and ">" in value


def held(reference: object) -> PythonObject | None:
    return next((each for each in _held if reference in (each.reference, each.description)), None)


def hold(value: Any, *, is_rows: bool = False) -> PythonObject:
    """Until `release`. The reference to code ends with its name, as one in YAML does."""
    if is_rows:
        kind, ending = f"{type(value).__name__} of {len(value)} rows", ""
    else:
        kind, name = _kind_and_name(value)
        ending = f":{name}"
    description, numbers = f"{_PREFIX}{kind}>{ending}", count(2)
    while held(description):
        description = f"{_PREFIX}{kind} #{next(numbers)}>{ending}"
    fingerprint = "" if is_rows else f"{zlib.crc32(ascii(list(_definition(value, set()))).encode()):08x}"
    _held.append(PythonObject(value, description, _import_path(value) or description, fingerprint))
    return _held[-1]


def release(each: PythonObject) -> None:
    _held.remove(each)


def secrets_of_object(value: Any) -> set[str]:
    """Those that its `repr` could show in an error."""
    attributes = value.keywords if isinstance(value, partial) else getattr(value, "__dict__", {})
    return secrets_in({name: item for name, item in attributes.items() if isinstance(item, str)})


def _kind_and_name(value: Any) -> tuple[str, str]:
    if isinstance(value, partial):
        kind, name = _kind_and_name(value.func)
        return f"partial of {kind}", name
    kind = "class" if inspect.isclass(value) else "function"
    if not inspect.isclass(value) and not inspect.isroutine(value):
        kind, value = "instance of", type(value)
    name = re.sub(r"\W|^(?=\d)", "_", value.__name__.strip("<>"))
    return f"{kind} {getattr(value, '__module__', 'builtins')}.{value.__qualname__}", name


def _import_path(value: Any) -> str | None:
    if not inspect.isclass(value) and not inspect.isfunction(value):
        return None
    module = sys.modules.get(value.__module__)
    is_importable = value.__module__ != "__main__" and getattr(module, "__spec__", None) is not None
    name = value.__name__
    return f"{value.__module__}:{name}" if is_importable and getattr(module, name, None) is value else None


def _definition(value: Any, seen: set[int]) -> Iterator[object]:
    """Its code, and the constants and code that it uses. Lists and dicts are left out, as they often hold state."""
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif id(value) not in seen:
        if not isinstance(value, tuple):
            seen.add(id(value))
        for part in _parts(value):
            yield from _definition(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | frozenset):
        return list(value) if isinstance(value, tuple) else sorted(value, key=repr)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, *value.keywords.items()]
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return [value.__func__, getattr(value, "__self__", None)]
    if _is_installed(value):
        return [getattr(value, "__wrapped__", None)]
    if inspect.isfunction(value):
        used = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        defaults = [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        enclosed = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        return [value.__code__, *defaults, *used, *enclosed]
    if inspect.isclass(value):
        members = [item for name, item in vars(value).items() if name != "__firstlineno__"]
        return [*value.__bases__, *members]
    return [type(value), *getattr(value, "__dict__", {}).values()]


def _is_installed(value: Any) -> bool:
    """Whether it is a module, or belongs to a library."""
    owner = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
    package = str(owner.__module__).partition(".")[0]
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    is_library = package in sys.stdlib_module_names or package == "ramet" or "-packages" in path
    return is_library and package != "__main__"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
