from typing import Literal

from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt

from ramet.settings import Keywords, Settings


class RouteSettings(Settings):
    max_total_sequence_length: PositiveInt | None = None
    """Overrides `policy.max_total_sequence_length` in this environment."""
    max_rollout_turns: PositiveInt | None = None
    """Overrides `grpo.max_rollout_turns` in this environment."""
    chat_template_kwargs: Keywords = Field(default_factory=dict)
    """Merged over `policy.tokenizer.chat_template_kwargs` in this environment."""
    use_chat_template: bool | None = None
    """Overrides `policy.tokenizer.use_chat_template` in this environment."""
    parse_reasoning: bool | None = None
    """Overrides `policy.generation.parse_reasoning` in this environment."""
    timeout_s: PositiveFloat = 600.0
    """A rollout fails if the environment spends this long on it after its last model call, playing or scoring it."""
    group_timeout_s: PositiveFloat | None = None
    """The same timeout for a whole group, including its group reward. Null means twice `timeout_s`."""
    on_error: FiniteFloat | Literal["unscored"] | None = None
    """The reward for an answer on which the reward code raises, hangs or crashes, or `unscored` to leave it out. Null
    leaves it out too, but [stops the run](faults.md#a-reward-that-raises) if that affects over 2% of the rollouts."""
    max_concurrency: PositiveInt | None = None
    """The maximum number of concurrent episodes for an agent or a server. Null means 256, or 16 for an agent program.
    A low limit on open files lowers it."""

    def parses_reasoning(self, default: bool) -> bool:
        return default if self.parse_reasoning is None else self.parse_reasoning
