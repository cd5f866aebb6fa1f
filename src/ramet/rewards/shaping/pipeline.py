"""Runs the stages in their order. Shaping always starts from the raw score, so it cannot be applied twice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ramet.errors import BadInput, NotScored
from ramet.records import Completion, Shaped, Task
from ramet.rewards.group import Group, ScoredRollout, by_role
from ramet.rewards.shaping.settings import ShapingSettings
from ramet.rewards.shaping.stage import Change, Stage, StageContext


class Shaper:
    """The tokenizer is needed only if the settings say so."""

    def __init__(self, settings: ShapingSettings | None = None, tokenizer: Any = None) -> None:
        self._settings = settings or ShapingSettings()
        self._stages: dict[str, tuple[Stage, bool]] = {}
        for name, section, earlier in self._settings.stages():
            stage = section.build(StageContext(tokenizer, self._settings.thinking_tags, earlier))
            if stage is not None:
                self._stages[name] = stage, section.reads_replies

    def shape(self, task: Task, completions: Sequence[Completion]) -> tuple[Completion, ...]:
        """Shape one whole group, a role at a time. If a stage cannot be applied, none of the group is scored."""
        scored = {
            index: self._unshaped(each, each.reward)
            for index, each in enumerate(completions)
            if each.reward is not None
        }
        roles = by_role(completions)
        for name, (stage, reads_replies) in self._stages.items():
            for role in roles:
                members = [index for index in role if not (reads_replies and completions[index].is_idle)]
                try:
                    changes = stage(Group(task, tuple(scored[index] for index in members))) if members else []
                except (NotScored, BadInput) as error:
                    return tuple(each.unscored(each.error or f"shaping.{name}: {error}") for each in completions)
                for index, change in zip(members, changes, strict=True):
                    scored[index] = _changed(scored[index], name, change)
        shaped = list(completions)
        for index, rollout in scored.items():
            shaped[index] = replace(rollout.completion, shaped=rollout.shaped)
        return tuple(shaped)

    def _unshaped(self, completion: Completion, reward: float) -> ScoredRollout:
        advantages, counts = self._settings.turn_advantages(completion)
        return ScoredRollout(completion, Shaped(reward, completion.score.components, {}, counts, advantages))


def _changed(rollout: ScoredRollout, stage: str, change: Change) -> ScoredRollout:
    """Each component is multiplied as the reward is, and takes an equal part of what is added."""
    before = rollout.shaped
    reward = before.reward * change.factor + change.offset if change.reward is None else change.reward
    parts = before.components
    components = {name: value * change.factor + change.offset / len(parts) for name, value in parts.items()}
    changes = {**before.changes, stage: reward - before.reward}
    after = Shaped(reward, components, changes, {**before.metrics, **change.metrics}, before.advantages)
    return ScoredRollout(rollout.completion, after)
