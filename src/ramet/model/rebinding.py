"""Gives a layer's own code other functions to call. Nothing global is patched."""

from collections.abc import Mapping
from inspect import getclosurevars, unwrap
from types import CellType, FunctionType
from typing import Any

from torch.nn import Module


def rebound(function: Any, replacements: Mapping[str, object]) -> FunctionType:
    """A copy of the function, within copies of its decorators, that finds the replacements under their global names.

    So do the functions of its module that it calls itself.
    """
    scope = function.__globals__
    closure = function.__closure__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        called = {name: _function_in(scope.get(name)) for name in function.__code__.co_names}
        helpers = {name: each for name, each in called.items() if each is not function and _calls(each, replacements)}
        scope = scope | {name: rebound(helper, replacements) for name, helper in helpers.items()} | dict(replacements)
    else:
        replacement = CellType(rebound(inner, replacements))
        closure = tuple(replacement if cell == CellType(inner) else cell for cell in closure or ())
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _function_in(value: object) -> object:
    """Where the package `kernels` is installed, it wraps such functions in modules."""
    return getclosurevars(type(value).forward).nonlocals.get("func") if isinstance(value, Module) else value


def _calls(function: object, names: Mapping[str, object]) -> bool:
    return isinstance(function, FunctionType) and not names.keys().isdisjoint(unwrap(function).__code__.co_names)
