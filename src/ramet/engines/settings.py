from typing import Annotated, Literal, TypeAlias

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ramet.model.settings import Device
from ramet.records import Sampling
from ramet.settings import Conflicts, Keywords, Settings, Url

Share: TypeAlias = Annotated[float, Field(gt=0, le=1)]


class GenerationSettings(Settings):
    backend: Literal["local", "openai"] = "local"
    """The engine. `local` is Ramet's own. `openai` asks an endpoint for the model called `policy.model_name`, and
    cannot be trained."""
    device: Device | None = None
    """Where the local engine runs. In training it then has a copy of the weights. Null takes `policy.device`."""
    own_process: bool = False
    """In training, give the local engine a process of its own. Weights reach it through a temporary file."""
    base_url: Url | None = None
    """The endpoint, up to and including `/v1`."""
    api_key: str | None = None
    """Sent to the endpoint as a bearer token."""
    max_connections: PositiveInt = 256
    """The most calls to the endpoint at once. A low limit on open files lowers it."""
    request_timeout_s: PositiveFloat = 600.0
    """How long one call to the endpoint may take."""
    extra_body: Keywords = Field(default_factory=dict)
    """Laid over each request to the endpoint, where null removes a key. `return_token_ids: true` asks vLLM for ids."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in one model call. Null lets a call use the rest of the context."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. 0 is greedy, which `ramet train` refuses."""
    top_p: Share = 1.0
    """Sample from the fewest likeliest tokens that hold this share of the probability."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. It applies before `top_p`."""
    val_temperature: NonNegativeFloat | None = None
    """The temperature of validation and `ramet eval`; 0 is greedy. Null takes `temperature`."""
    val_top_p: Share | None = None
    """`top_p` for validation and `ramet eval`. Null takes `top_p`."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = None
    """A call ends at the first of these strings. The answer includes it."""
    stop_token_ids: list[NonNegativeInt] | None = None
    """End tokens besides those that the model and its tokenizer declare."""
    parse_reasoning: bool = True
    """Keep what lies within `<think>` tags out of the answer."""
    max_batch_sequences: PositiveInt = 256
    """The most sequences that are decoded at once."""
    max_batch_tokens: PositiveInt = 2048
    """The most new tokens in one forward pass. A longer prompt is read in several."""
    kv_cache_gib: PositiveFloat | None = None
    """The most that the KV cache may grow to. Null is 4 GiB, or one full context if that is more."""

    @property
    def training(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k)

    @property
    def validation(self) -> Sampling:
        temperature = self.temperature if self.val_temperature is None else self.val_temperature
        return Sampling(temperature, self.val_top_p or self.top_p, self.top_k)

    def conflicts(self) -> Conflicts:
        if self.validation.temperature == 0:
            yield from self.without_effect("when validation is greedy", "val_top_p")
        if self.backend == "local":
            remote = ("base_url", "api_key", "max_connections", "request_timeout_s", "extra_body")
            yield from self.without_effect("unless backend is openai", *remote)
        else:
            local = ("device", "own_process", "max_batch_sequences", "max_batch_tokens", "kv_cache_gib")
            yield from self.without_effect("on an endpoint", *local)
            if self.base_url is None:
                yield "base_url", "is required by the backend openai"
