"""`shaping.reward_scaling`: clamps rewards to one interval, and maps that linearly to another."""

from collections.abc import Iterator, Sequence

from ramet.rewards.shaping.stage import Change, Stage, StageContext, StageSettings
from ramet.settings import Conflicts


class ScalingSettings(StageSettings):
    reads_replies = False

    enabled: bool = True
    """False switches the stage off, and keeps its settings."""
    source_min: float = 0.0
    """A lower reward is raised to this."""
    source_max: float = 1.0
    """A higher reward is lowered to this."""
    target_min: float = 0.0
    """What `source_min` becomes."""
    target_max: float = 1.0
    """What `source_max` becomes."""

    def conflicts(self) -> Conflicts:
        for interval in ("source", "target"):
            if getattr(self, f"{interval}_max") <= getattr(self, f"{interval}_min"):
                yield f"{interval}_max", f"must be above {interval}_min"

    def cautions(self, earlier: Sequence[StageSettings]) -> Iterator[str]:
        if self.enabled and self.source_max <= 1 and any(stage.adds_bonus for stage in earlier):
            yield (
                f"shaping.reward_scaling clamps rewards at {self.source_max:g}, which erases the bonuses of the "
                "stages before it. Raise its source_max."
            )

    def build(self, context: StageContext) -> Stage | None:
        return (lambda group: list(map(self._change, group.rewards))) if self.enabled else None

    def _change(self, reward: float) -> Change:
        slope = (self.target_max - self.target_min) / (self.source_max - self.source_min)
        clamped = min(max(reward, self.source_min), self.source_max)
        offset = self.target_min + slope * (clamped - reward - self.source_min)
        return Change(slope, offset, {"reward_scaling/clamped_frac": clamped != reward})
