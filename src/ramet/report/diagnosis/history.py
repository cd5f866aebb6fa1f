"""A run's metrics as columns, and the statistics that tell a finding from noise."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ramet.records import Outcome

Values: TypeAlias = NDArray[np.float64]

_IN_EVERY_ENVIRONMENT = "/total_reward/mean"


class MetricColumns:
    """The lines of one split, at 8 bytes for each value. One that is missing is NaN."""

    def __init__(self) -> None:
        self._length = 0
        self._columns: dict[str, array[float]] = {}
        self.environments: dict[str, None] = {}

    def add(self, line: Mapping[str, Any]) -> None:
        for name in (name for name in line if name not in self._columns):
            self._columns[name] = array("d", [math.nan] * self._length)
            if name.startswith("env/") and name.endswith(_IN_EVERY_ENVIRONMENT):
                self.environments[name.removeprefix("env/").removesuffix(_IN_EVERY_ENVIRONMENT)] = None
        for name, column in self._columns.items():
            column.append(value if isinstance(value := line.get(name), int | float) else math.nan)
        self._length += 1

    def names(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self._columns if name.startswith(prefix)]

    def column(self, name: str) -> Values:
        return np.array(self._columns[name]) if name in self._columns else np.full(self._length, np.nan)

    def span(self, env: str | None = None) -> "Span":
        """All steps, or those that drew a prompt of the environment."""
        drawn = self.column(f"env/{env}/num_rollouts" if env else "step")
        return Span(self, np.flatnonzero(np.isfinite(drawn)), env)


@dataclass(frozen=True, slots=True)
class Span:
    """Some steps, of one environment or of the whole run. Metrics are named without `env/<name>/`."""

    history: MetricColumns
    rows: NDArray[np.intp]
    env: str | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "Span":
        return replace(self, rows=self.rows[part])

    @property
    def steps(self) -> tuple[int, int]:
        first, last = self.history.column("step")[self.rows[[0, -1]]]
        return int(first), int(last)

    @property
    def when(self) -> str:
        first, last = self.steps
        return f"step {first}" if first == last else f"steps {first} to {last}"

    def full_name(self, metric: str) -> str:
        return f"env/{self.env}/{metric}" if self.env else metric

    def names(self, prefix: str) -> list[str]:
        return self.history.names(self.full_name(prefix))

    def values(self, metric: str) -> Values:
        return self.history.column(self.full_name(metric))[self.rows]

    def known(self, metric: str) -> Values:
        return (values := self.values(metric))[np.isfinite(values)]

    def total(self, metric: str) -> float:
        return float(self.known(metric).sum())

    def mean(self, metric: str) -> float:
        """Over rollouts, not over steps."""
        values, weights = self.values(metric), self.values("num_rollouts")
        known = np.isfinite(values) & (weights > 0)
        return float(np.average(values[known], weights=weights[known])) if known.any() else math.nan

    def prompts(self, *outcomes: Outcome) -> Values:
        """For each step, how many prompts ended in one of these ways, or in any."""
        counts: Values = np.nansum([self.values(f"prompts/{outcome}") for outcome in outcomes or Outcome], axis=0)
        return counts

    def latest(self, steps: int, counts: Values, needed: float) -> "Span":
        """The last `steps` steps, or as many more as it takes for their `counts` to reach what is `needed`."""
        enough = int(np.searchsorted(np.nancumsum(counts[::-1]), needed)) + 1
        return self[-max(steps, enough) :]


@dataclass(frozen=True, slots=True)
class Trend:
    """A metric's mean in the first and in the last third of a span."""

    before: float
    after: float
    score: float
    """The change, as a normal deviate."""

    @classmethod
    def of(cls, span: Span, metric: str) -> "Trend":
        values = span.known(metric)
        if (third := len(values) // 3) < 2:
            return cls(math.nan, math.nan, 0.0)
        early, late = values[:third], values[-third:]
        # The noise is in the jumps from step to step. A variance would count the trend itself.
        error = math.sqrt(np.mean(np.diff(values) ** 2) / third)
        # The floor keeps rounding from counting as a change in a metric that is constant.
        t, freedom = (late.mean() - early.mean()) / max(error, 1e-9), 2 * (third - 1)
        # Wallace's approximation. Few steps say little about their noise, so their t counts for less.
        return cls(early.mean(), late.mean(), math.copysign(math.sqrt(freedom * math.log1p(t * t / freedom)), t))

    @property
    def change(self) -> float:
        return self.after - self.before

    def __str__(self) -> str:
        return f"from {figure(self.before)} to {figure(self.after)}"


def surely_above(share: float, count: float, bound: float) -> bool:
    """Whether a share among `count` cases is two standard errors above the bound."""
    return count > 0 and share >= bound + 2 * math.sqrt(bound * (1 - bound) / count)


def figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{round(value, 6) + 0.0:.3g}"
