"""Where a rollout stands among its siblings. Group length penalties and GenRM's terms share these rules."""

from collections.abc import Sequence
from statistics import fmean


def lowness(values: Sequence[float]) -> list[float]:
    """Weights that sum to 0, where the lowest value's is 1 above the highest value's. Equal values all get 0."""
    span, middle = max(values) - min(values), fmean(values)
    return [(middle - value) / span if span else 0.0 for value in values]


def top_scorers(scores: Sequence[float], share: float) -> list[int]:
    """The indices of the best `share` of the scores, at least one, and of all that tie with them."""
    threshold = sorted(scores, reverse=True)[max(0, int(len(scores) * share) - 1)]
    return [index for index, score in enumerate(scores) if score >= threshold]
