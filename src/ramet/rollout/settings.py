from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ramet.engines.settings import GenerationSettings
from ramet.settings import Conflicts, FilePath, FolderOrHubName, Keywords, Settings


class TokenizerSettings(Settings):
    name: FolderOrHubName | None = None
    """Where the tokenizer comes from. Null uses the model's, which for an endpoint must be on this machine."""
    chat_template: FilePath | None = None
    """A Jinja file that replaces the tokenizer's chat template, in checkpoints too."""
    chat_template_kwargs: Keywords = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`. One that the template never reads is an error."""
    use_chat_template: bool | None = None
    """If false, a prompt is plain text: its messages' contents with blank lines between them. Null uses the template
    if there is one."""
    tools_as_text: bool = False
    """Describe tools in the system prompt and ask for calls in the Hermes form, whatever the template offers."""


class RolloutSettings(Settings):
    max_total_sequence_length: PositiveInt | None = None
    """The maximum number of tokens in a prompt and its reply together. Null uses the model's context length."""
    batch_wait_s: PositiveFloat = 30.0
    """With `deterministic`, how long an idle engine waits for the last episodes to make their next model call."""
    tokenizer: TokenizerSettings = TokenizerSettings()
    generation: GenerationSettings = GenerationSettings()


class FailureSettings(Settings):
    max_infra_attempts_per_prompt: PositiveInt = 4
    """How many attempts a group gets if it meets an outage: a timeout, a lost connection, a dead process, a reply that
    cannot be read, a full disk, or the HTTP status 401 to 403, 408, 429 or 5xx. It gets one more once another row has
    shown that the environment works."""
    max_data_attempts_per_prompt: PositiveInt = 2
    """How many attempts a group gets if it meets any other error. There is no wait between them."""
    backoff_base_s: NonNegativeFloat = 0.5
    """The backoff after a group's first outage. It doubles with each further outage."""
    max_backoff_s: NonNegativeFloat = 30.0
    """The upper limit of that backoff."""
    max_outage_s: NonNegativeFloat = 900.0
    """How long a run or an evaluation pauses while an environment or its judge fails for every row. It then saves and
    stops. Until the command has scored a first prompt of that environment, the limit is a tenth of this."""

    def conflicts(self) -> Conflicts:
        if self.max_backoff_s < self.backoff_base_s:
            yield "max_backoff_s", "is below backoff_base_s"
