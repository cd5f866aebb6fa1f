"""Calls a hook that gives numbers for a group's rollouts, and checks what it returns."""

import math
import reprlib
from typing import Any

from ramet.rewards.group import Group
from ramet.runtime.hooks import Hook, as_plain


def rollout_values(hook: Hook, group: Group, *, per_token: bool) -> list[Any]:
    """A finite number for each rollout, or if `per_token` allows it, a list with one for each sampled token."""
    place, count = group.task.place, len(group.rollouts)
    values = as_plain(hook(group, place))
    if not isinstance(values, list) or len(values) != count:
        raise hook.failure(
            place, f"returned {reprlib.repr(values)}, not a list with a value for each of {count} rollouts"
        )
    for index, (value, rollout) in enumerate(zip(values, group.rollouts, strict=True)):
        numbers = [value]
        if per_token and isinstance(value, list):
            numbers, tokens = value, rollout.completion.num_sampled
            if len(numbers) != tokens:
                raise hook.failure(place, f"returned {len(numbers)} values for the {tokens} tokens of rollout {index}")
        for number in numbers:
            if not isinstance(number, int | float) or not math.isfinite(number):
                raise hook.failure(place, f"returned {reprlib.repr(number)} for rollout {index}, not a finite number")
    return values
