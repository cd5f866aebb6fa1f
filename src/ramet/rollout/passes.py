"""What several rollouts of one prompt achieve together."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import comb
from statistics import fmean


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these rollouts, picked at random, include one with a reward above 0."""
    return 1 - comb(sum(reward <= 0 for reward in rewards), k) / comb(len(rewards), k)


def majority_at(k: int, votes: Sequence[tuple[Hashable, float]]) -> float:
    """The reward of the commonest (answer, reward) among the first k that have an answer. Ties are averaged."""
    counts = Counter(vote for vote in votes[:k] if vote[0] is not None)
    most = max(counts.values(), default=0)
    return fmean([reward for (_, reward), count in counts.items() if count == most] or [0.0])
