from pydantic import Field, PositiveFloat, PositiveInt

from ramet.settings import CodeReference, Conflicts, Keywords, Settings


class EnvironmentSettings(Settings):
    reward: CodeReference | None = None
    """A function `(answer, row)` that scores one answer, as `file.py:name` or `module:name`."""
    group_reward: CodeReference | None = None
    """A function `(answers, row)` that scores all answers to one prompt."""
    type: CodeReference | None = None
    """A subclass of `ramet.Environment`."""
    args: Keywords = Field(default_factory=dict)
    """Keyword arguments for that function or class."""
    max_total_sequence_length: PositiveInt | None = None
    """Replaces `policy.max_total_sequence_length` in this environment."""
    chat_template_kwargs: Keywords = Field(default_factory=dict)
    """Laid over `policy.tokenizer.chat_template_kwargs` in this environment."""
    use_chat_template: bool | None = None
    """Replaces `policy.tokenizer.use_chat_template` in this environment."""
    timeout_s: PositiveFloat = 600.0
    """A group fails once the environment has held it this long with no model call in progress."""

    def conflicts(self) -> Conflicts:
        if len(self.changed("reward", "group_reward", "type")) != 1:
            yield "", "needs exactly one of reward, group_reward and type"
