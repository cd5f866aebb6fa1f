"""Calls a reward function as TRL's `GRPOTrainer` does, in whichever process holds the function."""

import inspect
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from types import FrameType
from typing import Any, NamedTuple

from ramet.envs.calling import call, outcome_of, result_of
from ramet.errors import ConfigError, causes
from ramet.records import Message, Row, Score

_OF_ROLLOUTS = ("prompts", "completions", "completion_ids")
_KEYWORDS = {*_OF_ROLLOUTS, "trainer_state", "log_extra", "log_metric"}
_HIDDEN_COLUMNS = ("prompt", "completion")
_NO_SIGNALS = "signal only works in main thread"


class TrainerState(NamedTuple):
    global_step: int
    max_steps: int


class TrlRollout(NamedTuple):
    prompt: str | list[Message]
    completion: str | list[Message]
    completion_ids: list[int] | None
    row: Any


class TrlFunction(NamedTuple):
    name: str
    is_async: bool
    columns: list[str]
    """Those that it cannot be called without."""

    def check_row(self, row: Row) -> None:
        for column in self.columns:
            if column not in row or column in _HIDDEN_COLUMNS:
                given = [key for key in row if key not in _HIDDEN_COLUMNS]
                raise ValueError(f"{self.name} takes the column {column!r}, and the row gives it {given}")


def adapted(target: Any) -> tuple[Callable[..., Any], TrlFunction]:
    """A function `(rollouts, trainer_state)`. In its scores, a rollout that was skipped has no component."""
    if inspect.isclass(target) or not callable(target):
        raise ConfigError("should be a function, or an instance that can be called")
    if hasattr(target, "save_pretrained"):
        raise ConfigError("is a model, so give its folder or its name as reward_model")
    inner = target
    while isinstance(inner, partial):
        inner = inner.func
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
    parameters = inspect.signature(target).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        target = partial(_with_only, target, {each.name for each in named})
    columns = [each.name for each in named if each.default is each.empty and each.name not in _KEYWORDS]

    def score(rollouts: list[TrlRollout], state: TrainerState) -> list[Score]:
        batch = _Batch(name, rollouts, state)
        with _insisting_on_signals(name):
            results = target(**batch.keywords)
        return batch.scores(results)

    async def score_async(rollouts: list[TrlRollout], state: TrainerState) -> list[Score]:
        batch = _Batch(name, rollouts, state)
        return batch.scores(await target(**batch.keywords))

    return score_async if is_async else score, TrlFunction(name, is_async, columns)


def refuse_trl_style(target: Any) -> None:
    """Called with `(answer, row)`, such a function may not fail, but take the answer's characters for a batch."""
    parameters = inspect.signature(target).parameters if callable(target) else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if len(parameters.keys() & _KEYWORDS) + takes_any > 1 and "row" not in parameters:
        advice = "List it under reward_funcs, or if it does take one row, call that parameter `row`"
        raise ConfigError(f"has the signature of TRL's reward functions. {advice}")


def with_signals(score: Callable[..., Any]) -> Callable[..., Any]:
    """Calls it in a thread until it asks for a signal, as `math_verify` does. Then it blocks the loop, as in TRL."""
    uses_signals = False

    async def called(*arguments: Any) -> Any:
        nonlocal uses_signals
        if not uses_signals:
            try:
                return await call(score, *arguments)
            except ValueError as error:
                uses_signals = any(str(cause).startswith(_NO_SIGNALS) for cause in causes(error))
                if not uses_signals:
                    raise
        return await result_of(outcome_of(partial(score, *arguments)))

    return called


@contextmanager
def _insisting_on_signals(name: str) -> Iterator[None]:
    """Graders often catch every error and pay 0, so a signal that was refused is raised again here."""
    refused = []

    def watch(_: FrameType, event: str, function: Any) -> None:
        if event == "c_exception" and function.__module__ == "_signal":
            refused.append(function)

    profiler = sys.getprofile()
    if threading.current_thread() is not threading.main_thread():
        sys.setprofile(watch)
    try:
        yield
    finally:
        if sys.getprofile() is watch:
            sys.setprofile(profiler)
    if refused:
        raise ValueError(f"{_NO_SIGNALS}, and {name} uses one. Name it as file.py:name, without async code beside it")


def _with_only(function: Callable[..., Any], names: set[str], /, **keywords: Any) -> Any:
    return function(**{name: value for name, value in keywords.items() if name in names})


class _Batch:
    def __init__(self, name: str, rollouts: list[TrlRollout], state: TrainerState) -> None:
        self._name = name
        self._count = len(rollouts)
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = {}
        *own, rows = map(list, zip(*rollouts, strict=True))
        self.keywords: dict[str, Any] = {
            **{key: [row.get(key) for row in rows] for key in rows[0] if key not in _HIDDEN_COLUMNS},
            **dict(zip(_OF_ROLLOUTS, own, strict=True)),
            "trainer_state": state,
            "log_extra": self._log_extra,
            "log_metric": self._log_metric,
        }

    def scores(self, results: Any) -> list[Score]:
        metrics = {name: fmean(values) for name, values in self._metrics.items()}
        scores = []
        for index, value in enumerate(self._one_each(results, "returned")):
            is_skipped = value is None or (hasattr(value, "__float__") and math.isnan(value))
            details = {column: values[index] for column, values in self._extras.items()}
            scores.append(Score(0.0, {} if is_skipped else {self._name: value}, metrics, details))
        return scores

    def _log_extra(self, column: str, values: list[Any]) -> None:
        self._extras[column] = self._one_each(values, "gave log_extra")

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def _one_each(self, values: Any, what: str) -> list[Any]:
        found = list(values) if hasattr(values, "__iter__") and not isinstance(values, str | dict) else []
        if len(found) != self._count:
            raise ValueError(f"{self._name} {what} {values!r:.60}, not one value for each of {self._count} completions")
        return found
