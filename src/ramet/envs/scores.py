"""Turns whatever an environment returned into a score that can be trusted, or into the reason why there is none."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from ramet.errors import NotScored
from ramet.records import Score

_MAX_REWARD = 1e15
"""Below this, sums of squared rewards stay finite, even in float32."""
_MAX_DETAILS_DEPTH = 32
"""Half of the depth that Ramet reads back as JSON, which leaves room for the line around the details."""


def one_each(results: Any, count: int) -> list[Any]:
    """The results of a group, as a list with one for each rollout."""
    if results is None:
        return [None] * count
    if not isinstance(results, Iterable) or isinstance(results, str | Mapping):
        raise NotScored(f"a group needs a list of {count} rewards, not {results!r:.60}")
    values = list(results)
    if len(values) != count:
        raise NotScored(f"a group of {count} got {len(values)} rewards")
    return values


def checked(result: Any) -> Score:
    """A score with a finite reward. Raises `NotScored` otherwise."""
    if isinstance(result, Mapping):
        result = Score(components=result)
    elif not isinstance(result, Score):
        result = Score(result)
    components = {str(name): _number(value, f"the component {name!r}") for name, value in result.components.items()}
    reward = _number(sum(components.values()) if components and result.reward is None else result.reward, "the reward")
    metrics = {str(name): _metric(value, name) for name, value in result.metrics.items()}
    if not isinstance(result.details, Mapping):
        raise NotScored(f"the details are {result.details!r:.60}, not a mapping")
    _check_nesting(result.details, ())
    return Score(reward, components, metrics, result.details, role=result.role)


def _check_nesting(value: Any, above: tuple[int, ...]) -> None:
    """Details are saved as a part of a line of JSON."""
    if is_dataclass(value) and not isinstance(value, type):
        children: Iterable[Any] = (getattr(value, field.name) for field in fields(value))
    elif isinstance(value, Mapping | list | tuple | set):
        children = value.values() if isinstance(value, Mapping) else value
    else:
        return
    if id(value) in above or len(above) > _MAX_DETAILS_DEPTH:
        raise NotScored(f"the details contain themselves, or nest more than {_MAX_DETAILS_DEPTH} deep")
    for child in children:
        _check_nesting(child, (*above, id(value)))


def _metric(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise NotScored(f"the metric {name!r} is {value!r:.60}, not a number") from error


def _number(value: Any, what: str) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise NotScored(f"{what} is {value!r:.60}")
    if abs(number) > _MAX_REWARD:
        raise NotScored(f"{what} is {number:g}, which is beyond ±{_MAX_REWARD:g}")
    return number
