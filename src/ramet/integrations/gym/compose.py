"""Merges Gym's YAML files as Gym does: includes, `env.yaml`, overrides and then the directives."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeAlias

from ramet.errors import ConfigError
from ramet.runtime.yaml_files import merge, read_mapping

Tree: TypeAlias = dict[str, Any]

_DIRECTIVE_VALUE = re.compile(r"\$\{(inherit_from|copy):([^}]+)\}")
# For the configs that copy the policy's entry, which Gym leaves to a file of the user's choice.
_POLICY = {
    "responses_api_models": {
        "vllm_model": {
            "entrypoint": "app.py",
            "base_url": "${policy_base_url}",
            "api_key": "${policy_api_key}",
            "model": "${policy_model_name}",
            "return_token_id_information": False,
            "uses_reasoning_parser": True,
        }
    }
}


def compose(paths: Sequence[str], overrides: Mapping[str, Any], find: Callable[[str], Path | None]) -> Tree:
    """`find` looks a relative path up in the search roots. Interpolations are left as they are."""
    secrets_file = find("env.yaml")
    secrets = read_mapping(secrets_file) if secrets_file else {}
    loaded: list[Path] = []
    tree: Tree = {}
    for values in _files(paths or secrets.get("config_paths") or [], find, loaded, "config_paths"):
        tree = merge(tree, values)
    tree = merge(merge(tree, secrets), dict(overrides))
    return _with_directives({"policy_model": _POLICY} | tree | {"config_paths": list(map(str, loaded))})


def _files(paths: Any, find: Callable[[str], Path | None], loaded: list[Path], where: str) -> Iterator[Tree]:
    """Each file once, after the files that it includes."""
    if not isinstance(paths, list | tuple):
        raise ConfigError(f"{where} should be a list of paths, not {paths!r}")
    for name in paths:
        path = find(str(name))
        if path is None:
            raise MissingFile(f"{where} names", str(name))
        if path not in loaded:
            loaded.append(path)
            values = read_mapping(path)
            yield from _files(values.get("config_paths") or [], find, loaded, f"config_paths of {path}")
            yield values


class MissingFile(ConfigError):
    def __init__(self, needed_by: str, file: str) -> None:
        super().__init__(f"{needed_by} {file}, which is under no search root")
        self.file = file


def _with_directives(tree: Tree) -> Tree:
    """Sources are read from the tree as it was, so several nodes can inherit from one."""
    moved: list[str] = []

    def source(directive: str, path: str, within: tuple[str, ...]) -> Any:
        node: Any = tree
        for key in path.split("."):
            if not isinstance(node, dict) or key not in node:
                raise ConfigError(f"{directive} names {path}, which is not in the Gym config")
            node = node[key]
        if path in within:
            raise ConfigError(f"{directive} goes in a circle: {' -> '.join((*within, path))}")
        if "inherit" in directive:
            moved.append(path)
        return apply(deepcopy(node), (*within, path))

    def apply(node: Any, within: tuple[str, ...]) -> Any:
        match = isinstance(node, str) and _DIRECTIVE_VALUE.fullmatch(node)
        if match:
            return source(match[1], match[2].strip(), within)
        if not isinstance(node, dict):
            return [apply(item, within) for item in node] if isinstance(node, list) else node
        directive = next((key for key in ("_inherit_from", "_copy") if key in node), None)
        own = {key: item for key, item in node.items() if key != directive}
        if directive:
            own = merge(source(directive, str(node[directive]), within), own)
        deleted = {key.strip() for key in str(own.get("_delete_key", "")).split(",")} | {"_delete_key"}
        return {key: apply(item, within) for key, item in own.items() if key not in deleted}

    result: Tree = apply(tree, ())
    for path in moved:
        *parents, last = path.split(".")
        node = result
        for key in parents:
            node = node.get(key, {})
        node.pop(last, None)
    return result
