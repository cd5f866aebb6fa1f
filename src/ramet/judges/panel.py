"""Adds the rewards of an environment's judges to its own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from statistics import fmean

from ramet.judges.attached import Judge
from ramet.judges.base import Comparison, Response, response_of
from ramet.records import Completion, Score, Task
from ramet.runtime.coroutines import all_of

OWN = "own_reward"


async def judged(
    judges: Sequence[Judge], task: Task, completions: Sequence[Completion]
) -> tuple[list[Completion], dict[str, float]]:
    """The group with its judges' rewards, and their metrics. They see only replies without an error."""
    members = [index for index, each in enumerate(completions) if not each.error and not each.is_idle]
    if not judges or not members:
        return list(completions), {}
    # A reward without the judges' part would move its role's baseline.
    results = [replace(each, score=Score(role=each.score.role)) if each.is_idle else each for each in completions]
    responses = [response_of(completions[index].replies, completions[index].messages) for index in members]
    found = list(zip(judges, await all_of(judge.judge(task, responses) for judge in judges), strict=True))
    metrics: dict[str, float] = {}
    for judge, comparison in found:
        own = {**comparison.metrics, **_length_bias(responses, comparison.rewards)}
        metrics |= {f"judge/{judge.name}/{key}": value for key, value in own.items()}
    for place, index in enumerate(members):
        results[index] = _with_verdicts(completions[index], place, members, found)
    return results, metrics


def _length_bias(responses: Sequence[Response], rewards: Sequence[float | None]) -> dict[str, float]:
    """From 1, if the longer answer of every pair has the higher reward, to -1. Ties of either kind say nothing."""
    scored = [(len(each.answer), reward) for each, reward in zip(responses, rewards, strict=True) if reward is not None]
    products = ((length - other) * (reward - others) for (length, reward), (other, others) in combinations(scored, 2))
    signs = [math.copysign(1, product) for product in products if product]
    return {"num_rankings": 1, "num_net_longer": fmean(signs)} if signs else {}


def _with_verdicts(
    completion: Completion, place: int, members: Sequence[int], found: Sequence[tuple[Judge, Comparison]]
) -> Completion:
    own = completion.score
    keeps_own = own.reward is not None and not any(judge.settings.alone for judge, _ in found)
    parts = dict(own.components or {OWN: own.reward or 0.0}) if keeps_own else {}
    total = (own.reward or 0.0) * keeps_own
    for judge, comparison in found:
        reward = comparison.rewards[place]
        if reward is None and judge.settings.weight == 0:
            continue
        if reward is None:
            error = f"the judge {judge.name} did not score it: {comparison.error or 'it has no verdict'}"
            return completion.unscored(error, "infrastructure" if comparison.met_outage else None)
        total += judge.settings.weight * reward
        parts[judge.name] = parts.get(judge.name, 0.0) + judge.settings.weight * reward
    verdicts = {judge.name: _concerning(place, members, each) for judge, each in found if each.verdicts}
    metrics = own.metrics if own.reward is None else {**own.metrics, OWN: own.reward}
    details = {**own.details, "verdicts": verdicts} if verdicts else own.details
    return replace(completion, score=Score(total, parts if len(parts) > 1 else {}, metrics, details, role=own.role))


def _concerning(place: int, members: Sequence[int], comparison: Comparison) -> list[Mapping[str, object]]:
    """The verdicts on one rollout, which name the rollouts by their index in the whole group."""
    sides = ("response_i", "response_j")
    return [
        {**verdict, **{side: members[verdict[side]] for side in sides}}
        for verdict in comparison.verdicts
        if place in map(verdict.get, sides)
    ]
