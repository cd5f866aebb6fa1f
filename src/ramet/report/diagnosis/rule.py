"""What a rule is given, and what it returns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ramet.report.diagnosis.history import MetricColumns, Span, Values

Severity: TypeAlias = Literal["warning", "note"]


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
    patience: int = 5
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
        return [span for env in self.train.environments if len(span := self.train.span(env))]

    def played(self) -> list[Span]:
        """Each environment's steps or, where nothing was trained, its evaluation."""
        evaluated = (self.validation.span(env) for env in self.validation.environments or [None])
        return self.trained() or [span for span in evaluated if len(span)]

    def lately(self, span: Span, counts: Values, needed: float) -> Span:
        return span.latest(self.patience, counts, needed)


Rule: TypeAlias = Callable[[RunHistory], Iterable[Finding]]


def judges_of(span: Span) -> list[str]:
    parts = (name.rpartition("/") for name in span.names("judge/"))
    return sorted({judge for judge, _, metric in parts if metric.startswith("num_")})


def reward_range(span: Span) -> tuple[float, float]:
    """The best reward that a rollout of the span's environment has ever got, and how far below that the worst lies."""
    run = span.history.span(span.env)
    lowest, highest = run.known("total_reward/min"), run.known("total_reward/max")
    return (highest.max(), highest.max() - lowest.min()) if len(highest) else (0.0, 0.0)


def is_mastered(span: Span) -> bool:
    best, width = reward_range(span)
    return bool(width and span.mean("reward") >= best - width / 10)
