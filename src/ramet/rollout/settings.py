from pydantic import Field, PositiveFloat, PositiveInt

from ramet.engines.settings import GenerationSettings
from ramet.settings import FilePath, FolderOrHubName, Keywords, Settings


class TokenizerSettings(Settings):
    name: FolderOrHubName | None = None
    """Where the tokenizer comes from. Null takes the model's."""
    chat_template: FilePath | None = None
    """A Jinja file that replaces the tokenizer's chat template, in checkpoints too."""
    chat_template_kwargs: Keywords = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. One that the template never reads is refused."""
    use_chat_template: bool | None = None
    """If false, a prompt is plain text: its messages' contents with blank lines between them. Null uses the template
    if there is one."""


class RolloutSettings(Settings):
    max_total_sequence_length: PositiveInt | None = None
    """The most tokens in a prompt and its reply together. Null takes the model's context length."""
    batch_wait_s: PositiveFloat = 30.0
    """With `deterministic`, how long an idle engine waits for the last episodes to make their next model call."""
    tokenizer: TokenizerSettings = TokenizerSettings()
    generation: GenerationSettings = GenerationSettings()
