"""What several rollouts of one prompt achieve together."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import comb
from statistics import fmean


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The expected best reward of k of these rollouts. With rewards of 0 and 1, the chance that one passes."""
    ways = comb(len(rewards), k)
    if set(rewards) <= {0, 1}:
        return 1 - comb(rewards.count(0), k) / ways
    return sum(reward * (comb(below, k - 1) / ways) for below, reward in enumerate(sorted(rewards)))


def majority_at(k: int, votes: Sequence[tuple[Hashable, float]]) -> float:
    """The reward of the commonest (answer, reward) among the first k that have an answer. Ties are averaged."""
    counts = Counter(vote for vote in votes[:k] if vote[0] is not None)
    most = max(counts.values(), default=0)
    return fmean([reward for (_, reward), count in counts.items() if count == most] or [0.0])
