"""The stages in their order. Shaping always starts from the raw score, so it cannot be applied twice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ramet.errors import BadInput, NotScored
from ramet.records import Completion, Shaped, Task
from ramet.rewards.shaping import stages
from ramet.rewards.shaping.form import Zeroing, turn_advantages
from ramet.rewards.shaping.lengths import LengthPenalty
from ramet.rewards.shaping.settings import ShapingSettings
from ramet.rewards.shaping.stages import Change, Stage

OVERLONG = "reward_shaping"


class Shaper:
    """A stage is named by its key in the config. The tokenizer is needed only if the settings say so."""

    def __init__(self, settings: ShapingSettings | None = None, tokenizer: Any = None) -> None:
        self._settings = settings = settings or ShapingSettings()
        self._stages: dict[str, Stage] = {}
        if settings.effort_levels and settings.effort_levels.enabled:
            self._stages["effort_levels"] = partial(stages.effort, settings.effort_levels)
        if (zeroing := Zeroing(settings, tokenizer)).rules:
            self._stages["reward_penalties"] = zeroing
        if settings.length_penalty:
            self._stages["length_penalty"] = LengthPenalty(settings.length_penalty, settings.effort_levels, tokenizer)
        if settings.reward_scaling and settings.reward_scaling.enabled:
            self._stages["reward_scaling"] = partial(stages.scaling, settings.reward_scaling)
        if settings.reward_shaping and settings.reward_shaping.enabled:
            self._stages[OVERLONG] = partial(stages.overlong, settings.reward_shaping)

    def shape(self, task: Task, completions: Sequence[Completion]) -> tuple[Completion, ...]:
        """One whole group. If a stage cannot be applied, none of the group is scored."""
        group = [(each, self._start(each, each.reward)) for each in completions if each.reward is not None]
        for name, stage in self._stages.items() if group else ():
            try:
                changes = zip(group, stage(task, group), strict=True)
            except (NotScored, BadInput) as error:
                return tuple(each.unscored(each.error or f"shaping.{name}: {error}") for each in completions)
            group = [(completion, _changed(shaped, name, change)) for (completion, shaped), change in changes]
        results = (replace(completion, shaped=shaped) for completion, shaped in group)
        return tuple(each if each.reward is None else next(results) for each in completions)

    def _start(self, completion: Completion, reward: float) -> Shaped:
        advantages, counts = turn_advantages(self._settings, completion)
        return Shaped(reward, completion.score.components, metrics=counts, advantages=advantages)


def _changed(shaped: Shaped, stage: str, change: Change) -> Shaped:
    """Each component is multiplied as the reward is, and takes an equal part of what is added."""
    reward, parts = shaped.reward * change.factor + change.offset, shaped.components
    return replace(
        shaped,
        reward=reward,
        components={name: value * change.factor + change.offset / len(parts) for name, value in parts.items()},
        changes={**shaped.changes, stage: reward - shaped.reward},
        metrics={**shaped.metrics, **change.metrics},
    )
