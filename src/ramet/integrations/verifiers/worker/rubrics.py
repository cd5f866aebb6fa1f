"""Notices the reward functions that raise, which a classic rubric would log and count as 0."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import verifiers as vf


@dataclass(frozen=True, slots=True)
class Failure:
    """A function that has no weight is only a metric."""

    name: str
    weight: float
    error: Exception


_failures: ContextVar[list[tuple[Any, Failure]]] = ContextVar("failures")


def rubrics_in(rubric: Any) -> Iterator[Any]:
    yield rubric
    if isinstance(rubric, vf.RubricGroup):
        for inner in rubric.rubrics:
            yield from rubrics_in(inner)


def scores_groups(rubric: Any) -> bool:
    plain = (vf.Rubric.score_group, vf.RubricGroup.score_group)
    return any(each.has_group_rewards or type(each).score_group not in plain for each in rubrics_in(rubric))


async def score(rubric: Any, states: list[Any]) -> None:
    """The library's `score_group` would pass by a rubric's own `score_rollout`."""
    plain = (vf.Rubric.score_rollout, vf.RubricGroup.score_rollout)
    if scores_groups(rubric) or all(type(each).score_rollout in plain for each in rubrics_in(rubric)):
        await rubric.score_group(states)
    else:
        (state,) = states
        await rubric.score_rollout(state)


def reads_reasoning(environment: Any) -> bool:
    parsers = [environment.parser, *(each.parser for each in rubrics_in(environment.rubric))]
    return "<think>" in (environment.system_prompt or "") or any(
        isinstance(parser, vf.ThinkParser) or (isinstance(parser, vf.XMLParser) and "think" in parser.get_fields())
        for parser in parsers
    )


def weights(rubric: Any) -> dict[str, float]:
    pairs = zip(rubric._get_reward_func_names(), rubric._get_reward_weights(), strict=True)
    return {name: weight for name, weight in pairs if weight}


@contextmanager
def watching(rubric: Any) -> Iterator[list[tuple[Any, Failure]]]:
    """What fails in the block's scoring, each with its state, or with None if it was given the whole group."""
    for each in rubrics_in(rubric):  # Every time, since an environment may add functions as it runs.
        each.funcs = [
            function if hasattr(function, "is_watched") else _watched(function, weight, each._is_group_func(function))
            for function, weight in zip(each.funcs, each.weights, strict=True)
        ]
    found: list[tuple[Any, Failure]] = []
    token = _failures.set(found)
    try:
        yield found
    finally:
        _failures.reset(token)


def _watched(function: Callable[..., Any], weight: float, of_group: bool) -> Callable[..., Any]:
    """The library passes what a signature names. This one also asks for the state, to know whose score is lost."""
    signature = inspect.signature(function)
    name = getattr(function, "__name__", repr(function))
    parameters = list(signature.parameters.values())
    adds_state = not of_group and not any(p.name == "state" or p.kind == p.VAR_KEYWORD for p in parameters)

    @functools.wraps(function)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        state = None if of_group else keywords.get("state")
        if adds_state:
            keywords.pop("state", None)

        @contextmanager
        def noting() -> Iterator[None]:
            try:
                yield
            except Exception as error:
                _failures.get([]).append((state, Failure(name, weight, error)))
                raise

        def checked(result: Any) -> Any:
            if not of_group:
                float(result)
            return result

        async def finish(pending: Any) -> Any:
            with noting():
                return checked(await pending)

        with noting():
            result = function(*arguments, **keywords)
            return finish(result) if inspect.isawaitable(result) else checked(result)

    if adds_state:
        parameters.append(inspect.Parameter("state", inspect.Parameter.KEYWORD_ONLY, default=None))
    vars(watched).update(__signature__=signature.replace(parameters=parameters), is_watched=True)
    watched.__name__ = name
    return watched
