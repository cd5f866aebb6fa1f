from collections.abc import Iterator

from pydantic import Field

from ramet.rewards.shaping import effort, lengths, overlong, penalties, scaling
from ramet.rewards.shaping.custom import CustomStages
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
    custom: CustomStages = Field(default_factory=list)
    """Your own stages, which run last. Each is `file.py:name`, or has the keys below. See [Hooks](hooks.md)."""


class ShapingSettings(TurnPenaltySettings, Stages):
    def stages(self) -> Iterator[tuple[str, StageSettings, list[StageSettings]]]:
        """Each configured stage with its name, and with the stages that run before it."""
        sections = {name: value for name, value in self if isinstance(value, StageSettings)}
        for stage in self.custom:
            name, number = stage.hook.name, 1
            while name in sections or name in Stages.model_fields:
                number += 1
                name = f"{stage.hook.name}_{number}"
            sections[name] = stage
        for place, (name, section) in enumerate(sections.items()):
            yield name, section, list(sections.values())[:place]

    @property
    def needs_tokenizer(self) -> bool:
        return any(isinstance(section, StageSettings) and section.needs_tokenizer for _, section in self)

    def cautions(self) -> Iterator[str]:
        for _, section, earlier in self.stages():
            yield from section.cautions(earlier)

    def conflicts(self) -> Conflicts:
        yield from super().conflicts()
        if self.malformed_thinking_advantage is None and not self.reward_penalties.penalize_malformed_think_tag:
            yield from self.without_effect("without a rule on think tags", "thinking_tags")
