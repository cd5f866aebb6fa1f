"""A prompt group as shaping stages, advantage estimators and samplers see it, and how its rollouts compare.

`Group` is public. Its documented members are copies wherever they could be changed, so no hook can alter a record.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ramet.records import Completion, Message, PromptGroupRecord, Row, Shaped, Task

ROUNDING = 1e-12


@dataclass(frozen=True)
class ScoredRollout:
    completion: Completion
    shaped: Shaped
    """Its reward after the stages that have run so far."""

    @property
    def reward(self) -> float:
        return self.shaped.reward

    @property
    def components(self) -> dict[str, float]:
        return dict(self.shaped.components)

    @property
    def role(self) -> str | None:
        return self.completion.score.role

    @property
    def answer(self) -> str:
        return self.completion.answer

    @cached_property
    def messages(self) -> list[Message]:
        return deepcopy(list(self.completion.messages))

    @cached_property
    def token_ids(self) -> list[int]:
        """The sampled tokens, turn after turn."""
        return [token for turn in self.completion.turns for token in turn.token_ids]

    @cached_property
    def logprobs(self) -> list[float]:
        """The sampler's, for each of `token_ids`."""
        return [logprob for turn in self.completion.turns for logprob in turn.logprobs]


@dataclass(frozen=True)
class Group:
    """One prompt's `row` and `rollouts`. It holds only the scored ones, so a failed one cannot move a baseline."""

    task: Task
    rollouts: tuple[ScoredRollout, ...]

    @classmethod
    def of(cls, record: PromptGroupRecord, indices: Sequence[int] | None = None) -> Self:
        """Of the rollouts at the indices, or of all."""
        members = record.completions if indices is None else [record.completions[index] for index in indices]
        return cls(record.task, tuple(ScoredRollout(each, each.shaped) for each in members if each.shaped))

    @cached_property
    def row(self) -> Row:
        return deepcopy(self.task.row)

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts]


def by_role(completions: Sequence[Completion]) -> list[list[int]]:
    """The indices of the scored rollouts, in the sets that are compared with each other: one, except in a game."""
    roles: dict[str | None, list[int]] = {}
    for index, completion in enumerate(completions):
        if completion.reward is not None:
            roles.setdefault(completion.score.role, []).append(index)
    return list(roles.values())


def varies(values: ArrayLike) -> bool:
    """Whether the values differ by more than rounding."""
    array = np.asarray(values, dtype=np.float64)
    return array.size > 1 and bool(np.ptp(array) > ROUNDING * max(1.0, np.abs(array).max()))


def lowness(values: Sequence[float]) -> list[float]:
    """Weights that sum to 0, where the lowest value's is 1 above the highest value's. Equal values all get 0."""
    span = max(values) - min(values)
    middle = fmean(values)
    return [(middle - value) / span if span else 0.0 for value in values]


def top_scorers(scores: Sequence[float], share: float) -> list[int]:
    """The indices of the best `share` of the scores, at least one, and of all that tie with them."""
    threshold = sorted(scores, reverse=True)[max(0, int(len(scores) * share) - 1)]
    return [index for index, score in enumerate(scores) if score >= threshold]
