"""`shaping.reward_shaping`: penalises truncated rollouts, or applies DAPO's soft overlong punishment."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from ramet.rewards.group import ScoredRollout
from ramet.rewards.shaping.stage import Change, Stage, StageContext, StageSettings, generated_tokens
from ramet.settings import Conflicts


class OverlongSettings(StageSettings):
    enabled: bool = True
    """False switches the stage off, and keeps its settings."""
    stop_properly_penalty_coef: Annotated[float, Field(ge=0, le=1)] | None = None
    """A truncated rollout keeps this share of a positive reward. It cannot be combined with the keys below."""
    max_response_length: PositiveInt | None = None
    """DAPO: the generated tokens at which the whole penalty is due."""
    overlong_buffer_length: PositiveInt | None = None
    """DAPO: the penalty grows from 0 over this many tokens before that."""
    overlong_buffer_penalty: NonNegativeFloat | None = None
    """DAPO: the whole penalty."""

    def conflicts(self) -> Conflicts:
        dapo = ("max_response_length", "overlong_buffer_length", "overlong_buffer_penalty")
        if not self.enabled:
            return
        missing = [name for name in dapo if getattr(self, name) is None]
        if self.stop_properly_penalty_coef is not None:
            yield from self.without_effect("with stop_properly_penalty_coef", *dapo)
        elif missing:
            yield from ((name, "is required, unless stop_properly_penalty_coef is set") for name in missing)
        elif (self.overlong_buffer_length or 0) > (self.max_response_length or 0):
            yield "overlong_buffer_length", "is above max_response_length"

    def build(self, context: StageContext) -> Stage | None:
        return (lambda group: list(map(self._change, group.rollouts))) if self.enabled else None

    def _change(self, rollout: ScoredRollout) -> Change:
        if self.stop_properly_penalty_coef is not None:
            # Multiplying a negative reward would pay for being truncated.
            penalized = rollout.completion.truncated and rollout.reward > 0
            return Change(self.stop_properly_penalty_coef if penalized else 1.0)
        buffer = self.overlong_buffer_length or 1
        excess = (generated_tokens(rollout.completion) - (self.max_response_length or 0) + buffer) / buffer
        return Change(offset=-(self.overlong_buffer_penalty or 0) * min(1, max(0, excess)))
