"""A prompt group as shaping stages and advantage estimators see it, and how its rollouts compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ramet.records import Completion, PromptGroupRecord, Shaped, Task

ROUNDING = 1e-12


@dataclass(frozen=True, slots=True)
class ScoredRollout:
    completion: Completion
    shaped: Shaped
    """Its reward after the stages that have run so far."""

    @property
    def reward(self) -> float:
        return self.shaped.reward


@dataclass(frozen=True, slots=True)
class Group:
    """Holds only the scored rollouts, so a failed one cannot move a baseline."""

    task: Task
    rollouts: Sequence[ScoredRollout]

    @classmethod
    def of(cls, record: PromptGroupRecord) -> Self:
        return cls(record.task, [ScoredRollout(each, each.shaped) for each in record.completions if each.shaped])

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts]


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
