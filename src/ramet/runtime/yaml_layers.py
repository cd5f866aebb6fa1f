"""Merges a YAML file, the files that its `defaults` name, and overrides into plain values, and resolves interpolations.

Every string comes out `Anchored` at the folder of the file that gave it, or at the working directory.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ramet.errors import ConfigError, Problem
from ramet.runtime.yaml_files import explain, merge, misread_numbers, read_mapping
from ramet.settings import Anchored, folder_of, map_leaves, unanchored

_LEADING_REFERENCE = re.compile(r"\$\{(\w[\w.-]*)\}")
_UNKNOWN_RESOLVER = re.compile(r"Unsupported interpolation type (\w+)$")


def layered(
    source: Path | Mapping[str, Any],
    overrides: Iterable[str],
    combine: Callable[[Any, Any], Any] = merge,
    amend: Callable[[Path, dict[str, Any]], None] | None = None,
) -> tuple[dict[str, Any], list[Problem]]:
    """The values before interpolation, and the problems that still allowed the rest to be read.

    `combine` lays a file over those that it inherits from. `amend` may change each file's values as they are read.
    """

    def read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
        if path in children:
            raise ConfigError(f"defaults go in a circle: {' -> '.join(map(str, (*children, path)))}")
        where = f"{path} (in the defaults of {children[-1]})" if children else str(path)
        values = read_mapping(path, where, decimal=True)
        if amend:
            amend(path, values)
        return inherit(values, path.parent, (*children, path))

    def inherit(written: Mapping[str, Any], folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
        values = _anchor(written, folder)
        parents = values.pop("defaults", None) or []
        if not isinstance(parents, list):
            parents = [parents]
        inherited: dict[str, Any] = {}
        for parent in parents:
            if not isinstance(parent, str):
                raise ConfigError(f"defaults: should be a path or a list of paths, not {parent!r}")
            inherited = combine(inherited, read((folder / Path(parent).expanduser()).resolve(), children))
        return dict(combine(inherited, values))

    values = read(source.resolve(), ()) if isinstance(source, Path) else inherit(source, Path.cwd(), ())
    problems: list[Problem] = []
    for override in overrides:
        try:
            _override(values, override)
        except ConfigError as error:
            problems += error.problems
    return values, problems


def _anchor(value: Any, folder: Path) -> Any:
    def anchored(leaf: Any) -> Any:
        return Anchored.at(os.fspath(leaf), folder) if isinstance(leaf, str | os.PathLike) else leaf

    return map_leaves(value, anchored)


def _override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    parts = re.sub(r"\[(\d+)\]", r".\1", key.lstrip("+")).split(".")
    if not equals or not all(parts):
        raise ConfigError(f"{override!r}: an override should look like dotted.key=value")
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError.at(key, f"cannot read the value {text!r}: {explain(error)}") from error
    misread = [Problem(key, problem) for _, problem in misread_numbers(text)]
    if misread:
        raise ConfigError(*misread)

    def put(node: Any, depth: int) -> Any:
        if depth == len(parts):
            return merge(node, _anchor(parsed["value"], Path.cwd()))
        part = parts[depth]
        above = ".".join(parts[:depth])
        if isinstance(node, list):
            if not part.isdigit() or int(part) >= len(node):
                raise ConfigError.at(key, f"{above} is a list, whose indices go from 0 to {len(node) - 1}")
            return [put(item, depth + 1) if index == int(part) else item for index, item in enumerate(node)]
        if node is not None and not isinstance(node, dict):
            raise ConfigError.at(key, f"{above} is {node!r}, which has no keys; replace all of it, as {above}={{...}}")
        return (node or {}) | {part: put((node or {}).get(part), depth + 1)}

    values.update(put(values, 0))


def resolve(values: dict[str, Any], problems: list[Problem], hints: Mapping[str, str] | None = None) -> dict[str, Any]:
    """A value that cannot be resolved is reported and left out. `hints` explain unknown resolvers, by their names."""
    try:
        root = OmegaConf.create(unanchored(values), flags={"allow_objects": True})
    except OmegaConfBaseException as error:
        raise ConfigError(*problems, explain(error)) from error

    def walk(raw: Any, node: Any, path: str) -> Any:
        resolved = {}
        items = raw.items() if isinstance(raw, dict) else enumerate(raw)
        for key, item in items:
            try:
                value = node[key]
                if isinstance(item, dict | list):
                    resolved[key] = walk(item, value, f"{path}{key}.")
                    continue
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True)
                resolved[key] = _anchor(value, _origin(item, values))
            except OmegaConfBaseException as error:
                reason = "has no value yet" if item == "???" else _unresolved(error, hints or {})
                problems.append(Problem(f"{path}{key}", reason))
        return resolved if isinstance(raw, dict) else list(resolved.values())

    resolved: dict[str, Any] = walk(values, root, "")
    return resolved


def _unresolved(error: Exception, hints: Mapping[str, str]) -> str:
    reason = str(error).splitlines()[0]
    resolver = _UNKNOWN_RESOLVER.search(reason)
    if resolver and resolver[1] in hints:
        return hints[resolver[1]]
    return reason.rpartition("while resolving interpolation: ")[2]


def _origin(value: Any, values: dict[str, Any]) -> Path:
    """A value that starts with `${key}` is relative to whatever that key's value is relative to."""
    match = _LEADING_REFERENCE.match(value) if isinstance(value, str) else None
    if match:
        target: Any = values
        for key in match[1].split("."):
            target = target.get(key) if isinstance(target, dict) else None
        if isinstance(target, str):
            return _origin(target, values)
    return folder_of(value)
