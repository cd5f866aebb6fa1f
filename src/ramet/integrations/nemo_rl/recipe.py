"""Reads a recipe as NeMo RL does, but leaves environment variables unread, since they may hold secrets."""

import operator
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import omegaconf
from omegaconf import OmegaConf

from ramet.errors import ConfigError
from ramet.integrations.nemo_rl.advice import OVERRIDE_MARKER
from ramet.runtime.yaml_files import merge
from ramet.runtime.yaml_layers import layered, resolve
from ramet.settings import map_leaves

MISSING = "???"

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
# Resolvers are global, so ours have names that no config would use.
_PREFIX = "nemo_recipe."
_RESOLVER = re.compile(rf"(?<!\\)\$\{{\s*(?=(?:{'|'.join(_ARITHMETIC)}|oc\.env):|oc\.decode:\s*\$\{{oc\.env:)")
# Characters for private use, which carry a `$` and a `???` through the resolution untouched.
_DOLLAR, _OPEN = "\ue000", "\ue001"
_IS_RECENT = not omegaconf.__version__.startswith("2.3.")
LOOPS = ("grpo", "distillation", "sft")
_OTHER_ALGORITHMS = ("dpo", "rm", "ppo")


def read_recipe(path: Path, overrides: Iterable[str]) -> dict[str, Any]:
    """Texts come out as a config would have them: with `${oc.env:...}` in place, and any other `${` escaped."""
    values, problems = layered(path, overrides, _merge)
    is_other = values.keys() & _OTHER_ALGORITHMS and not any(map(values.get, LOOPS))
    if is_other or not isinstance(values.get("policy"), dict):
        needs = "it needs the section policy, and grpo, distillation or sft"
        raise ConfigError(*problems, f"{path} is no NeMo RL recipe that Ramet can run; {needs}")
    _register_resolvers()
    resolved = resolve(map_leaves(_without_markers(values), _shielded), problems)
    if problems:
        raise ConfigError(*problems)
    recipe: dict[str, Any] = map_leaves(resolved, _unshielded)
    return recipe


def is_open(value: Any) -> bool:
    """Whether the value is known only later."""
    return isinstance(value, str) and (value == MISSING or re.search(r"(?<!\\)\$\{", value) is not None)


def as_text(text: str) -> str:
    return text.replace("${", r"\${")


def _merge(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict) and not over.get(OVERRIDE_MARKER):
        return base | {key: _merge(base.get(key), value) for key, value in over.items()}
    return over if isinstance(over, dict) else merge(base, over)


def _without_markers(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_markers(item) for key, item in value.items() if key != OVERRIDE_MARKER}


def _shielded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return _OPEN if value == MISSING else _RESOLVER.sub("${" + _PREFIX, value)


def _unshielded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return MISSING if _OPEN in value else as_text(str(value)).replace(_DOLLAR, "$")


def _register_resolvers() -> None:
    # In OmegaConf 2.3 the first name is for an older kind of resolver, and later the second is deprecated.
    register: Any = OmegaConf.register_resolver if _IS_RECENT else OmegaConf.register_new_resolver
    for name in _ARITHMETIC:
        register(_PREFIX + name, partial(_computed, name), replace=True)
    for name in ("oc.env", "oc.decode"):
        register(_PREFIX + name, partial(_deferred, name), replace=True)


def _computed(name: str, left: Any, right: Any) -> Any:
    if _OPEN in (left, right):
        return _OPEN
    if not all(isinstance(each, int | float) for each in (left, right)):
        raise ValueError(f"{name} needs two numbers now, and no variable; give this key's value as an override")
    result = _ARITHMETIC[name](left, right)
    # A quotient is a float even where it counts something.
    return int(result) if name == "div" and result.is_integer() else result


def _deferred(name: str, *arguments: Any) -> str:
    return f"{_DOLLAR}{{{name}:{','.join(map(_argument, arguments))}}}"


def _argument(value: Any) -> str:
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if _DOLLAR in value or (re.fullmatch(r"[A-Za-z_/][\w/.-]*", value) and value.lower() != "null"):
        return value
    return "'" + value.replace("'", r"\'") + "'"
