from collections.abc import Iterator

from ramet.rewards.shaping import effort, lengths, overlong, penalties, scaling
from ramet.rewards.shaping.stage import StageSettings
from ramet.rewards.shaping.turns import TurnPenaltySettings
from ramet.settings import Conflicts, Settings


class Stages(Settings):
    """The table of shaping stages. They run in this order, and a stage's key is also its name in the metrics."""

    effort_levels: effort.EffortSettings | None = None
    reward_penalties: penalties.PenaltySettings = penalties.PenaltySettings()
    length_penalty: lengths.LengthPenaltySettings | None = None
    reward_scaling: scaling.ScalingSettings | None = None
    reward_shaping: overlong.OverlongSettings | None = None


class ShapingSettings(TurnPenaltySettings, Stages):
    def stages(self) -> Iterator[tuple[str, StageSettings, list[StageSettings]]]:
        """Each configured stage with its name, and with the stages that run before it."""
        sections = {name: value for name, value in self if isinstance(value, StageSettings)}
        for place, (name, section) in enumerate(sections.items()):
            yield name, section, list(sections.values())[:place]

    @property
    def needs_tokenizer(self) -> bool:
        return any(section.needs_tokenizer for _, section, _ in self.stages())

    def cautions(self) -> Iterator[str]:
        for _, section, earlier in self.stages():
            yield from section.cautions(earlier)

    def conflicts(self) -> Conflicts:
        yield from super().conflicts()
        if self.malformed_thinking_advantage is None and not self.reward_penalties.penalize_malformed_think_tag:
            yield from self.without_effect("without a rule on think tags", "thinking_tags")
