"""`shaping.custom`: the user's own stages."""

from functools import cached_property
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field

from ramet.rewards.group import Group
from ramet.rewards.hooks import rollout_values
from ramet.rewards.shaping.stage import Change, Stage, StageContext, StageSettings
from ramet.runtime.hooks import Hook
from ramet.settings import CodeReference, Keywords


class CustomSettings(StageSettings):
    reads_replies = False

    name: CodeReference
    """A function that is given a `ramet.Group` and returns a reward for each rollout, as `file.py:name`."""
    args: Keywords = Field(default_factory=dict)
    """Keyword arguments for it."""

    @cached_property
    def hook(self) -> Hook:
        return Hook.taking("group", "shaping.custom", self.name, self.args)

    def build(self, context: StageContext) -> Stage:
        return self._shape

    def _shape(self, group: Group) -> list[Change]:
        pairs = zip(group.rewards, rollout_values(self.hook, group, per_token=False), strict=True)
        return [Change(offset=new - old, reward=float(new)) for old, new in pairs]


def _entry(value: Any) -> Any:
    return value if isinstance(value, dict) else {"name": value}


CustomStages: TypeAlias = list[Annotated[CustomSettings, BeforeValidator(_entry)]]
