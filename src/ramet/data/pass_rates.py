"""A prompt sampler that spends its draws on the rows that the model sometimes solves. It uses only the public hook."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from ramet.rewards.group import Group

_MAX_REVISITS = 64
"""Of one source, waiting. The oldest are dropped, since the model has moved on."""


@dataclass(slots=True)
class _Progress:
    """Through one source."""

    drawn: int = 0
    visited: int = 0
    """The rows of its epochs that have been drawn or skipped."""
    revisits: list[int] = field(default_factory=list)


class PassRateSampler:
    """Goes through the rows in shuffled epochs, and keeps a moving average of each row's pass rate.

    A row that has just passed, but in under half of its rollouts, is revisited at once, in at most `revisit_share` of
    the draws. In later epochs, a row that always or never passes is drawn only with the probability `floor`.
    """

    def __init__(self, success_reward: float = 1.0, revisit_share: float = 0.5, floor: float = 0.2) -> None:
        if not 0 <= revisit_share < 1:
            raise ValueError(f"revisit_share should be at least 0 and below 1, not {revisit_share}")
        if not 0.01 <= floor <= 1:
            raise ValueError(f"floor should be from 0.01 to 1, not {floor}")
        self._success_reward = float(success_reward)
        self._revisit_share = revisit_share
        self._floor = floor

    def start(self, rows: Any, seed: int) -> None:
        self._seed = seed
        self._random = np.random.default_rng(seed)
        self._sources = [source for source in rows.sources if source.indices]
        self._progress = [_Progress() for _ in self._sources]
        self._pass_rates = np.full(len(rows), np.nan, dtype="<f2")
        self._orders: dict[int, tuple[int, Sequence[int]]] = {}
        """Each source's latest epoch, and the order of its rows."""

    def next_rows(self, count: int) -> list[int]:
        return [self._next_row() for _ in range(count)]

    def observe(self, index: int, group: Group) -> None:
        rewards = [rollout.completion.reward or 0.0 for rollout in group.rollouts]
        if not rewards:
            return
        pass_rate = fmean(reward >= self._success_reward for reward in rewards)
        self._pass_rates[index] = np.nanmean([self._pass_rates[index], pass_rate])
        for source, progress in zip(self._sources, self._progress, strict=True):
            if index in source.indices and 0 < pass_rate < 0.5 and index not in progress.revisits:
                progress.revisits = [*progress.revisits, index][-_MAX_REVISITS:]

    def state_dict(self) -> dict[str, Any]:
        return {
            "pass_rates": self._pass_rates.tobytes().hex(),  # A list would be slow, as this is read after every draw.
            "progress": [asdict(progress) for progress in self._progress],
            "random": self._random.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass_rates = np.frombuffer(bytearray.fromhex(state["pass_rates"]), dtype="<f2")
        self._progress = [_Progress(**progress) for progress in state["progress"]]
        self._random.bit_generator.state = state["random"]

    def _next_row(self) -> int:
        weights = np.array([source.weight for source in self._sources])
        number = int(self._random.choice(len(weights), p=weights / weights.sum()))
        progress = self._progress[number]
        progress.drawn += 1
        may_revisit = int(progress.drawn * self._revisit_share) > int((progress.drawn - 1) * self._revisit_share)
        if may_revisit and progress.revisits:
            return progress.revisits.pop(0)
        while True:
            index = self._visit(number)
            if self._random.random() < self._chance(float(self._pass_rates[index])):
                return index

    def _visit(self, number: int) -> int:
        indices, progress = self._sources[number].indices, self._progress[number]
        epoch, place = divmod(progress.visited, len(indices))
        progress.visited += 1
        if number not in self._orders or self._orders[number][0] != epoch:
            order = np.random.default_rng([self._seed, number, epoch]).permutation(len(indices))
            self._orders[number] = epoch, order.tolist()
        return int(indices[self._orders[number][1][place]])

    def _chance(self, pass_rate: float) -> float:
        """The standard deviation of a pass, as a share of the largest that it can have."""
        return 1.0 if math.isnan(pass_rate) else max(self._floor, 2 * math.sqrt(pass_rate * (1 - pass_rate)))
