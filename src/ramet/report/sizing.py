"""Advice on the group size and the prompts of a step, from the groups that `ramet check` has sampled.

The prompts' pass rates are taken to follow a beta distribution, which is fitted to those groups. It tells how often a
group of any size has a spread. Its price is the distinct tokens that are sampled for each such group. The advised
size is the largest at about the lowest price, since the prompts that a smaller one misses are the hard ones.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from ramet.ids import Ids
from ramet.learner.sharing import count_nodes
from ramet.records import PromptGroupRecord
from ramet.rewards.group import Group, by_role, varies
from ramet.training.settings import GrpoSettings

_SIZES = (4, 8, 16, 32, 64)
_FEWEST_GROUPS = 8
_SHAPES = np.geomspace(0.05, 50, 25).tolist()
_ENOUGH_SPREAD = 0.75
_FAIR_PRICE = 1.4
_WORTH_A_CHANGE = 1.2
_IDLE_STEPS = 0.05
"""The share of steps that may go without a signal."""


class PassRates(NamedTuple):
    """A beta distribution."""

    alpha: float
    beta: float

    @classmethod
    def fit(cls, groups: Sequence[Sequence[float]]) -> Self:
        """By maximum likelihood. A rollout passes if it beats its group's mean, or ties in one of the better groups."""
        rewards = np.concatenate(groups)
        middle = (rewards.min() + rewards.max()) / 2
        counts = []
        for group in groups:
            bar = fmean(group) if varies(group) else middle
            passes = sum(reward > bar for reward in group)
            counts.append((passes, len(group) - passes))
        candidates = (cls(alpha, beta) for alpha, beta in product(_SHAPES, _SHAPES))
        return max(candidates, key=lambda rates: sum(rates.log_probability(*count) for count in counts))

    def log_probability(self, passes: int, failures: int) -> float:
        """Of one order of these outcomes."""
        return _log_beta(self.alpha + passes, self.beta + failures) - _log_beta(self.alpha, self.beta)

    def spread(self, size: int) -> float:
        """The share of groups of this size that have both a pass and a failure."""
        return 1 - math.exp(self.log_probability(size, 0)) - math.exp(self.log_probability(0, size))


def _log_beta(first: float, second: float) -> float:
    return math.lgamma(first) + math.lgamma(second) - math.lgamma(first + second)


@dataclass(frozen=True, slots=True)
class _Costs:
    """In distinct tokens, each time beyond what other groups or siblings share."""

    prompt: float
    rollout: float

    @classmethod
    def of(cls, records: Sequence[PromptGroupRecord]) -> Self:
        rollouts = [each.turns for record in records for each in record.usable.values()]
        of_prompts = count_nodes([replace(turns[0], token_ids=Ids()) for turns in rollouts])
        of_all = count_nodes([turn for turns in rollouts for turn in turns])
        return cls(of_prompts / len(records), (of_all - of_prompts) / len(rollouts))

    def group(self, size: int) -> float:
        return self.prompt + size * self.rollout


def sizing_lines(records: Sequence[PromptGroupRecord], settings: GrpoSettings) -> Iterator[str]:
    """Nothing if the groups are too few to tell. An environment without any spread says nothing about sizes."""
    records = [record for record in records if record.objective == "reward" and len(record.usable) > 1]
    with_spread = {record.task.env for record in records if varies(Group.of(record).rewards)}
    records = [record for record in records if record.task.env in with_spread]
    groups = [Group.of(record, role).rewards for record in records for role in by_role(record.completions)]
    # A game's groups are split by role, so their size is not the setting's.
    if len(records) < _FEWEST_GROUPS or len(groups) > len(records):
        return
    rates, costs = PassRates.fit(groups), _Costs.of(records)
    present = settings.num_generations_per_prompt
    prices = {size: costs.group(size) / rates.spread(size) for size in sorted({*_SIZES, max(2, present)})}
    fair = [size for size, price in prices.items() if price <= _FAIR_PRICE * min(prices.values())]
    size = max(fair)
    is_as_good = present in fair and rates.spread(size) < _WORTH_A_CHANGE * rates.spread(present)
    if is_as_good or rates.spread(present) >= _ENOUGH_SPREAD:
        size = present
    shares = ", ".join(f"{rates.spread(each):.0%} at {each}" for each in prices)
    yield (
        f"Groups    A prompt costs {costs.prompt:,.0f} distinct tokens, and a rollout {costs.rollout:,.1f}. "
        f"By group size, a spread is likely in {shares}."
    )
    yield f"Advice    {_advice(settings, size, rates.spread(size))}"


def _advice(settings: GrpoSettings, size: int, spread: float) -> str:
    present = settings.num_generations_per_prompt
    if size == present:
        advice = f"Keep grpo.num_generations_per_prompt at {size}."
    else:
        advice = f"Set grpo.num_generations_per_prompt to {size}, the largest at which a signal is cheap."
    if settings.use_dynamic_sampling:
        return advice
    needed = math.ceil(math.log(_IDLE_STEPS) / math.log(max(1 - spread, _IDLE_STEPS)))
    if settings.num_prompts_per_step >= needed:
        return f"{advice} Keep grpo.num_prompts_per_step at {settings.num_prompts_per_step}."
    idle = (1 - spread) ** settings.num_prompts_per_step
    return f"{advice} Raise grpo.num_prompts_per_step to {needed}, or {idle:.0%} of the first steps have no signal."
