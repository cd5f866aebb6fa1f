"""Checks merged values against the schema, and finds every problem in one go."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ramet.config.conflicts import conflicts_of
from ramet.config.keys import fields, nearest, section_of
from ramet.config.schema import NEMO_RL_ADVICE, Config, Mode
from ramet.envs.builtin.settings import BUILT_IN
from ramet.errors import Problem
from ramet.redaction import is_secret
from ramet.settings import Settings, map_leaves, reason_of


def validate(values: dict[str, Any], mode: Mode) -> tuple[Config | None, list[Problem]]:
    """The problems, and the config without the keys that have one, if it can do without them."""
    values = map_leaves(values, lambda leaf: leaf)
    for name, field in Config.model_fields.items():
        # A section with nothing under it reads as null.
        is_needed = name != "policy" or mode in ("train", "eval")
        if values.get(name) is None and section_of(field.annotation) and is_needed:
            values[name] = {}
    if not values["env"] and isinstance(values["judges"], dict) and len(values["judges"]) == 1:
        # A judge alone needs no more than an environment of its name, which plays one turn.
        values["env"] = {name: {} for name in values["judges"]}
    problems = NEMO_RL_ADVICE.take_keys(values["env"])
    config = _without_wrong_keys(values, problems)

    if config is not None:
        conflicts = [*_conflicts(config, ""), *conflicts_of(config, mode)]
    else:
        conflicts = list(_section_conflicts(values))
        if not values["data"] and mode in ("train", "eval") and not _has(values["env"], "vf"):
            conflicts.append(("data.train", "is required"))
    wrong = list(problems)
    for key, reason in conflicts:
        # Dropping a wrong key can leave its section incomplete, which is no second problem.
        key = _as_written(values, key.split("."))
        if not any(f"{other}.".startswith(f"{key}.") for other in wrong):
            problems[key] = f"{problems[key]}; it also {reason}" if key in problems else reason
    return config, [Problem(key, reason) for key, reason in problems.items()]


def _without_wrong_keys(values: dict[str, Any], problems: dict[str, str]) -> Config | None:
    try:
        return Config.model_validate(values)
    except ValidationError as failure:
        places = [(_locate(values, error), error) for error in failure.errors()]
    for path, error in places:
        problems.setdefault(".".join(map(str, path)), _reason(error, path, values))
    for path, _ in places:
        _drop(values, path)
    try:
        return Config.model_validate(values)
    except ValidationError:
        return None


def _locate(values: Any, error: ErrorDetails) -> list[Any]:
    """The path as the user wrote it, without the levels that shorthands and unions add."""
    path = []
    for part in error["loc"]:
        if _has(values, part):
            path.append(part)
            values = values[part]
    if error["type"] == "invalid_key":
        path[-1] = error["input"]  # Its location has 0 for false.
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path


def _has(node: Any, part: Any) -> bool:
    return part in node if isinstance(node, dict) else isinstance(node, list) and part in range(len(node))


def _drop(node: Any, path: list[Any]) -> None:
    """Remove the innermost key on the path. A list goes as a whole, so that no other index shifts."""
    owner, name = None, None
    for part in path:
        if not _has(node, part):
            return
        if isinstance(node, dict):
            owner, name = node, part
        node = node[part]
    if owner is not None:
        del owner[name]


def _as_written(values: Any, parts: list[str]) -> str:
    """Leave out the list index and the name that a single source, or `verifiers` environment, is given."""
    kept: list[str] = []
    for part in parts:
        key = int(part) if part.isdigit() and isinstance(values, list) else part
        if _has(values, key):
            values = values[key]
        elif part == "0" or kept[-1:] == [part] == ["validation"] or (kept == ["env", "vf"] and part != parts[-1]):
            continue
        kept.append(part)
    return ".".join(filter(None, kept))


def _reason(error: ErrorDetails, path: list[Any], values: Any) -> str:
    if path and is_secret(path[-1]) and error["type"] != "extra_forbidden":
        return "should be text"
    nemo = NEMO_RL_ADVICE.reason_for(error, path)
    if nemo:
        return nemo
    if error["type"] == "extra_forbidden":
        parent = ".".join(map(str, path[:-1]))
        return f"unknown key; did you mean {nearest(Config, error['loc'], parent, _options(values, path[:-1]))}?"
    return reason_of(error)


def _options(values: Any, path: list[Any]) -> list[str]:
    """The keys that a built-in environment adds to the section at the path."""
    kind = values["env"][path[1]].get("type") if len(path) > 1 and path[0] == "env" else None
    model = BUILT_IN[kind][1] if isinstance(kind, str) and kind in BUILT_IN else Settings
    prefix = "".join(f"{part}." for part in path[2:] if part != "args")
    return [key.removeprefix(prefix) for key, _ in fields(model) if key.startswith(prefix)]


def _section_conflicts(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The conflicts within each section that is sound by itself."""
    for name, field in Config.model_fields.items():
        section, is_named = section_of(field.annotation) or (None, False)
        if section and not is_named and values.get(name) is not None:
            with suppress(ValidationError):
                yield from _conflicts(section.model_validate(values[name]), f"{name}.")


def _conflicts(value: Any, prefix: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Settings):
        yield from ((prefix + key, reason) for key, reason in value.conflicts())
    if isinstance(value, Settings | dict | list):
        items = enumerate(value) if isinstance(value, list) else dict(value).items()
        for key, item in items:
            yield from _conflicts(item, f"{prefix}{key}.")
