"""What an error says of a NeMo RL key that stands in a config."""

from collections.abc import Iterator, Sequence
from typing import Any

from ramet.integrations.nemo_rl.table import rule_at

SEE_CONVERT = "(see `ramet convert`)"
OVERRIDE_MARKER = "_override_"


def unknown_key(path: Sequence[object], value: Any) -> str | None:
    if path[-1] == OVERRIDE_MARKER:
        return f"this is NeMo RL's marker; here mappings always merge {SEE_CONVERT}"
    rule = rule_at(path)
    if rule and rule.target:
        return f"unknown key; did you mean {rule.target}? That is where this NeMo RL key now belongs {SEE_CONVERT}"
    if targets := list(dict.fromkeys(_targets(path, value))):
        return f"this NeMo RL section's keys now belong under {', '.join(targets)} {SEE_CONVERT}"
    return known_key(path) or next(filter(None, (known_key(inner) for inner, _ in _within(path, value))), None)


def known_key(path: Sequence[object]) -> str | None:
    """For a key that is no typo, since any name may stand in its place."""
    if (rule := rule_at(path)) is None:
        return None
    if rule.target:
        return f"this NeMo RL key now belongs under {rule.target} {SEE_CONVERT}"
    return f"this NeMo RL key is gone: {rule.reason} {SEE_CONVERT}"


def _targets(path: Sequence[object], value: Any) -> Iterator[str]:
    return (rule.target for inner, _ in _within(path, value) if (rule := rule_at(inner)) and rule.target)


def _within(path: Sequence[object], value: Any) -> Iterator[tuple[Sequence[object], Any]]:
    for name, item in value.items() if isinstance(value, dict) else ():
        yield (*path, name), item
        yield from _within((*path, name), item)
