"""What a diagnosis rule works with: a run's metrics, statistics that tell signal from noise, and findings."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ramet.records import Outcome

Values: TypeAlias = NDArray[np.float64]
Severity: TypeAlias = Literal["warning", "note"]

FEW_STEPS = 12
"""The least that a trend needs."""
# A rule is tried again after every step, so the scores of the trends that it reports must be far beyond chance.
CLEAR, POSSIBLE = 3.5, 1.5

_IN_EVERY_ENVIRONMENT = "/total_reward/mean"


class MetricColumns:
    """The lines of one split, at 8 bytes for each value. One that is missing is NaN."""

    def __init__(self) -> None:
        self._length = 0
        self._columns: dict[str, array[float]] = {}
        self.environments: dict[str, None] = {}

    def add(self, line: Mapping[str, Any]) -> None:
        for name in line:
            if name not in self._columns:
                self._columns[name] = array("d", [math.nan] * self._length)
                if name.startswith("env/") and name.endswith(_IN_EVERY_ENVIRONMENT):
                    self.environments[name.removeprefix("env/").removesuffix(_IN_EVERY_ENVIRONMENT)] = None
        for name, column in self._columns.items():
            value = line.get(name)
            column.append(value if isinstance(value, int | float) else math.nan)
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

    columns: MetricColumns
    rows: NDArray[np.intp]
    env: str | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "Span":
        return replace(self, rows=self.rows[part])

    @property
    def steps(self) -> tuple[int, int]:
        first, last = self.columns.column("step")[self.rows[[0, -1]]]
        return int(first), int(last)

    @property
    def when(self) -> str:
        first, last = self.steps
        return f"step {first}" if first == last else f"steps {first} to {last}"

    def full_name(self, metric: str) -> str:
        return f"env/{self.env}/{metric}" if self.env else metric

    def names(self, prefix: str) -> list[str]:
        return self.columns.names(self.full_name(prefix))

    def values(self, metric: str) -> Values:
        return self.columns.column(self.full_name(metric))[self.rows]

    def known(self, metric: str) -> Values:
        values = self.values(metric)
        return values[np.isfinite(values)]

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

    def judges(self) -> list[str]:
        parts = (name.rpartition("/") for name in self.names("judge/"))
        return sorted({judge for judge, _, metric in parts if metric.startswith("num_")})

    def is_self_play(self) -> bool:
        """Then one role may gain what another loses, and the mean reward shows no progress."""
        return len(self.names("role_reward/")) > 1

    def reward_range(self) -> tuple[float, float]:
        """The best reward that a rollout of the environment has ever got, and how far below that the worst lies."""
        run = self.columns.span(self.env)
        lowest, highest = run.known("total_reward/min"), run.known("total_reward/max")
        return (highest.max(), highest.max() - lowest.min()) if len(highest) else (0.0, 0.0)

    def is_mastered(self) -> bool:
        best, width = self.reward_range()
        return bool(width and self.mean("reward") >= best - width / 10)


@dataclass(frozen=True, slots=True)
class Trend:
    """A metric's mean in the first and in the last third of a span."""

    before: float
    after: float
    score: float
    """The change, as a z-score."""

    @classmethod
    def of(cls, span: Span, metric: str) -> "Trend":
        values = span.known(metric)
        third = len(values) // 3
        if third < 2:
            return cls(math.nan, math.nan, 0.0)
        early, late = values[:third], values[-third:]
        # The noise is in the jumps from step to step. A variance would count the trend itself.
        error = math.sqrt(np.mean(np.diff(values) ** 2) / third)
        # The floor keeps rounding from counting as a change in a metric that is constant.
        t = (late.mean() - early.mean()) / max(error, 1e-9)
        freedom = 2 * (third - 1)
        # Wallace's approximation. Few steps say little about their noise, so their t counts for less.
        return cls(early.mean(), late.mean(), math.copysign(math.sqrt(freedom * math.log1p(t * t / freedom)), t))

    @property
    def change(self) -> float:
        return self.after - self.before

    def __str__(self) -> str:
        return f"from {rounded(self.before)} to {rounded(self.after)}"


@dataclass(frozen=True, slots=True)
class Finding:
    topic: str
    title: str
    evidence: str
    advice: str
    """Names the settings to change. Empty if there is nothing to do."""
    env: str | None
    metric: str
    """The full name of the metric that shows it."""
    steps: tuple[int, int]
    severity: Severity = "warning"

    @classmethod
    def at(
        cls, span: Span, topic: str, metric: str, title: str, evidence: str, advice: str, severity: Severity = "warning"
    ) -> "Finding":
        return cls(topic, title, evidence, advice, span.env, span.full_name(metric), span.steps, severity)


@dataclass(frozen=True, slots=True)
class RunHistory:
    """A run so far."""

    config: Mapping[str, Any]
    min_steps: int = 5
    """For how many steps a state must last."""
    train: MetricColumns = field(default_factory=MetricColumns)
    validation: MetricColumns = field(default_factory=MetricColumns)

    def add(self, line: Mapping[str, Any]) -> None:
        (self.train if line.get("split") == "train" else self.validation).add(line)

    def setting(self, key: str) -> Any:
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def trained(self) -> list[Span]:
        """Each environment's steps."""
        return [span for span in map(self.train.span, self.train.environments) if len(span)]

    def rewarded(self) -> list[Span]:
        """Without the environments that only have demonstrations or a teacher."""
        return [span for span in self.trained() if len(span.known("reward"))]

    def played(self) -> list[Span]:
        """Each environment's steps or, where nothing was trained, its evaluation."""
        evaluated = (self.validation.span(env) for env in self.validation.environments or [None])
        return self.trained() or [span for span in evaluated if len(span)]

    def recent(self, span: Span, counts: Values, needed: float) -> Span:
        """The last `min_steps` steps, or as many more as it takes for their `counts` to reach what is `needed`."""
        enough = int(np.searchsorted(np.nancumsum(counts[::-1]), needed)) + 1
        return span[-max(self.min_steps, enough) :]


def surely_above(share: float, count: float, bound: float) -> bool:
    """Whether a share among `count` cases is two standard errors above the bound."""
    return count > 0 and share >= bound + 2 * math.sqrt(bound * (1 - bound) / count)


def rounded(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{round(value, 6) + 0.0:.3g}"
