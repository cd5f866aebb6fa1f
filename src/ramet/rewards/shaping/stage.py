"""What a shaping stage is. A built-in stage is one module with a `StageSettings`, and one field of `Stages`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from ramet.errors import NotScored
from ramet.records import Completion
from ramet.rewards.group import Group
from ramet.settings import Settings


@dataclass(frozen=True, slots=True)
class Change:
    """The reward becomes `reward * factor + offset`. In this form it can be applied to the components too."""

    factor: float = 1.0
    offset: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    reward: float | None = None
    """The result, from a stage that knows it without the rounding of that sum."""


Stage: TypeAlias = Callable[[Group], list[Change]]
"""A change for each rollout of a group. Raises `NotScored` if the group lacks what the stage needs."""


@dataclass(frozen=True, slots=True)
class StageContext:
    tokenizer: Any
    """The policy's tokenizer, if any stage `needs_tokenizer`."""
    thinking_tags: Sequence[str]
    earlier: Sequence["StageSettings"]


class StageSettings(Settings):
    reads_replies: ClassVar[bool] = True
    """If so, it does not see the seats that never had to act."""

    @abstractmethod
    def build(self, context: StageContext) -> Stage | None:
        """None if these settings switch the stage off."""

    @property
    def needs_tokenizer(self) -> bool:
        return False

    @property
    def adds_bonus(self) -> bool:
        return False

    def cautions(self, earlier: Sequence["StageSettings"]) -> Iterator[str]:
        """What is allowed but probably not meant, given the stages that run before this one."""
        yield from ()


def generated_tokens(completion: Completion) -> int:
    """Over all turns, so that tokens cannot be moved to one that is not measured."""
    messages = (reply.message for reply in completion.replies)
    said = (message.get(key) for message in messages for key in ("content", "reasoning_content", "tool_calls"))
    if not completion.num_sampled and any(said):
        raise NotScored("it needs a rollout's length, and this one has neither token ids nor a usage count")
    return completion.num_sampled
