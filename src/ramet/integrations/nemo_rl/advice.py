"""The hints that a config error gives when it finds one of NeMo RL's keys or resolvers."""

from collections.abc import Iterator, Sequence
from typing import Any

from ramet.integrations.nemo_rl.table import rule_at

SEE_CONVERT = "(see `ramet convert`)"
OVERRIDE_MARKER = "_override_"
RESOLVER_HINTS = {
    name: f"{name} is NeMo RL's resolver; write the number {SEE_CONVERT}"
    for name in ("add", "sub", "mul", "div", "max")
}


def unknown_key(path: Sequence[object], value: Any) -> str | None:
    if path[-1] == OVERRIDE_MARKER:
        return f"this is NeMo RL's marker; here mappings always merge {SEE_CONVERT}"
    rule = rule_at(path)
    if rule and rule.target:
        return f"unknown key; did you mean {rule.target}? That is where this NeMo RL key now belongs {SEE_CONVERT}"
    nested = list(_keys_within(path, value))
    targets = dict.fromkeys(rule.target for rule in map(rule_at, nested) if rule and rule.target)
    if targets:
        return f"this NeMo RL section's keys now belong under {', '.join(targets)} {SEE_CONVERT}"
    return next(filter(None, map(known_key, [path, *nested])), None)


def known_key(path: Sequence[object]) -> str | None:
    """For a key that cannot be called a typo, since any name may stand in its place."""
    rule = rule_at(path)
    if rule is None:
        return None
    if rule.target:
        return f"this NeMo RL key now belongs under {rule.target} {SEE_CONVERT}"
    return f"this NeMo RL key is gone: {rule.reason} {SEE_CONVERT}"


def _keys_within(path: Sequence[object], value: Any) -> Iterator[Sequence[object]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield *path, name
            yield from _keys_within((*path, name), item)
