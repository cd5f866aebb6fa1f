"""The hints that a config error gives when it finds one of NeMo RL's keys or resolvers."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import ErrorDetails

from ramet.data.settings import SourceSettings
from ramet.integrations.nemo_rl.table import rule_at

_SEE_CONVERT = "(see `ramet convert`)"
OVERRIDE_MARKER = "_override_"
RESOLVER_HINTS = {
    name: f"{name} is NeMo RL's resolver; write the number {_SEE_CONVERT}"
    for name in ("add", "sub", "mul", "div", "max")
}
_OPEN_SECTIONS = (
    ["env"],
    ["env", "nemo_gym"],
    ["env", "nemo_gym", "policy_model", "responses_api_models", "vllm_model"],
)


def take_keys(env: Any) -> dict[str, str]:
    """Remove NeMo RL's keys where the schema would take them for an environment's name or a variable of Gym's."""
    problems = {}
    for path in _OPEN_SECTIONS:
        section: Any = {"env": env}
        for key in path:
            section = section.get(key) if isinstance(section, dict) else None
        if not isinstance(section, dict):
            continue
        for name in list(section):
            problem = _known_key([*path, name])
            if problem:
                problems[".".join([*path, name])] = problem
                del section[name]
    return problems


def reason_for(error: ErrorDetails, path: list[Any]) -> str | None:
    """If NeMo RL explains the schema's error. `path` is its place as the user wrote it."""
    if error["type"] == "extra_forbidden":
        return _unknown_key(path, error["input"])
    if path == ["policy", "scheduler"] and isinstance(error["input"], list):
        return _known_key(path)
    if path[:2] == ["data", "validation"] and len(path) == 3 and path[2] not in SourceSettings.model_fields:
        return _known_key(path)  # The schema has taken it for the name of a set.
    if path == ["policy", "generation", "backend"] and error["input"] == "vllm":
        return f"NeMo RL's vllm is vllm_http here {_SEE_CONVERT}"
    return None


def _unknown_key(path: Sequence[object], value: Any) -> str | None:
    if path[-1] == OVERRIDE_MARKER:
        return f"this is NeMo RL's marker; here mappings always merge {_SEE_CONVERT}"
    rule = rule_at(path)
    if rule and rule.target:
        return f"unknown key; did you mean {rule.target}? That is where this NeMo RL key now belongs {_SEE_CONVERT}"
    nested = list(_keys_within(path, value))
    targets = dict.fromkeys(rule.target for rule in map(rule_at, nested) if rule and rule.target)
    if targets:
        return f"this NeMo RL section's keys now belong under {', '.join(targets)} {_SEE_CONVERT}"
    return next(filter(None, map(_known_key, [path, *nested])), None)


def _known_key(path: Sequence[object]) -> str | None:
    """For a key that cannot be called a typo, since any name may stand in its place."""
    rule = rule_at(path)
    if rule is None:
        return None
    if rule.target:
        return f"this NeMo RL key now belongs under {rule.target} {_SEE_CONVERT}"
    return f"this NeMo RL key is gone: {rule.reason} {_SEE_CONVERT}"


def _keys_within(path: Sequence[object], value: Any) -> Iterator[Sequence[object]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield *path, name
            yield from _keys_within((*path, name), item)
