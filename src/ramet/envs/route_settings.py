from typing import Literal

from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt

from ramet.settings import Keywords, Settings


class RouteSettings(Settings):
    max_total_sequence_length: PositiveInt | None = None
    """Replaces `policy.max_total_sequence_length` in this environment."""
    max_rollout_turns: PositiveInt | None = None
    """Replaces `grpo.max_rollout_turns` in this environment."""
    chat_template_kwargs: Keywords = Field(default_factory=dict)
    """Laid over `policy.tokenizer.chat_template_kwargs` in this environment."""
    use_chat_template: bool | None = None
    """Replaces `policy.tokenizer.use_chat_template` in this environment."""
    parse_reasoning: bool | None = None
    """Replaces `policy.generation.parse_reasoning` in this environment."""
    timeout_s: PositiveFloat = 600.0
    """A rollout fails once the environment has held it this long since its last model call, playing or scoring."""
    group_timeout_s: PositiveFloat | None = None
    """The same for a whole group, with its group reward. Null is twice `timeout_s`."""
    on_error: FiniteFloat | Literal["unscored"] | None = None
    """For an answer on which the reward raises, hangs or crashes: its reward, or `unscored` to leave it out. Null does
    too, but [stops the run](faults.md#a-reward-that-raises) once that happens to more than 2% of the rollouts."""
    max_concurrency: PositiveInt | None = None
    """The most episodes that an agent or a server is given at once. Null is 256, or 16 for an agent program. A low
    limit on open files lowers it."""

    def parses_reasoning(self, default: bool) -> bool:
        return default if self.parse_reasoning is None else self.parse_reasoning
