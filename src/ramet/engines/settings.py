from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ramet.model.settings import Device
from ramet.records import Sampling
from ramet.settings import AnyPath, Conflicts, Keywords, Settings, Url

Share: TypeAlias = Annotated[float, Field(gt=0, le=1)]

VLLM_PACKAGE = "vllm==0.35.0"
CPU_BATCH_SEQUENCES, CPU_BATCH_TOKENS = 256, 2048


@dataclass(frozen=True, slots=True)
class Backend:
    package: str
    """Its `build.py` opens the engine."""
    keys: tuple[str, ...]
    """The keys of `policy.generation` that it reads, of those that not every engine does."""
    takes_tokens: bool = True


_HTTP = ("api_key", "max_connections", "request_timeout_s")
_LOCAL = ("device", "own_process", "kv_cache_gib", "max_batch_sequences", "max_batch_tokens")
BACKENDS = {
    "local": Backend("ramet.engines.local", _LOCAL),
    "vllm_http": Backend("ramet.engines.vllm", ("vllm_cfg", *_HTTP)),
    "openai": Backend("ramet.engines.endpoint", ("base_url", "extra_body", *_HTTP), takes_tokens=False),
}
if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[*BACKENDS]


class VllmSettings(Settings):
    urls: list[Url] = Field(default_factory=list)
    """Servers that are running already. Without any, they are launched."""
    venv: AnyPath | None = None
    """A venv that has vLLM. Null builds one from `package`."""
    package: str = VLLM_PACKAGE
    """What is installed for it."""
    ray_serve: bool = False
    """Launch them as a Ray Serve deployment: on the cluster at `cluster.ray_address`, or else on this machine."""
    replicas: PositiveInt = 1
    """How many servers are launched."""
    tensor_parallel_size: PositiveInt = 1
    """The GPUs of each. On this machine they are taken from the last one down."""
    gpu_memory_utilization: Share | None = None
    """The share of a GPU's memory that a server takes. Null is vLLM's default, or 0.5 with `colocated`."""
    weight_transfer: Literal["auto", "folder", "nccl", "ipc"] = "auto"
    """How [weights reach the servers](vllm.md#weight-sync): through the run folder, by NCCL to other GPUs, or by CUDA
    IPC on the learner's. `auto` takes a direct way if there is one and it passes its trial."""
    extra_cli_args: list[Annotated[str, BeforeValidator(str)]] = Field(default_factory=list)
    """Further arguments of `vllm serve`."""
    variables: dict[str, Annotated[str, BeforeValidator(str)]] = Field(default_factory=dict)
    """Environment variables for the servers."""
    server_timeout: PositiveFloat = 600.0
    """How long a server may take to start, to come back, or to load weights."""

    def conflicts(self) -> Conflicts:
        if self.urls:
            for_launching = type(self).model_fields.keys() - {"urls", "weight_transfer", "server_timeout"}
            yield from self.without_effect("with urls", *for_launching)
        elif self.venv:
            yield from self.without_effect("with venv", "package")
            if not (self.venv / "bin" / "vllm").exists():
                yield "venv", f"{self.venv} has no bin/vllm"
        flags = {argument.partition("=")[0] for argument in self.extra_cli_args}
        if flags & {"--api-key", "--hf-token"}:
            yield "extra_cli_args", "would show a secret on a command line; give HF_TOKEN under variables"
        if flags & {"--host", "--port"}:
            yield "extra_cli_args", "cannot move a server off its port on loopback, as its control routes take no key"


class ColocatedSettings(Settings):
    enabled: bool = False
    """Launch the vLLM servers on the learner's GPUs, where they sleep while it trains."""


class GenerationSettings(Settings):
    backend: BackendName = "local"
    """The engine. `local` is Ramet's own, and `vllm_http` is [vLLM](vllm.md). `openai` asks an endpoint for the model
    called `policy.model_name`, and cannot be trained."""
    vllm_cfg: VllmSettings = VllmSettings()
    colocated: ColocatedSettings = ColocatedSettings()
    device: Device | None = None
    """Where the local engine runs. In training it then has a copy of the weights. Null takes `policy.device`."""
    own_process: bool = False
    """In training, give the local engine a process of its own. Weights reach it through a temporary file."""
    base_url: Url | None = None
    """The endpoint, up to and including `/v1`."""
    api_key: str | None = None
    """Sent to the endpoint, or to running vLLM servers, as a bearer token."""
    max_connections: PositiveInt = 256
    """The most calls to the endpoint, or to a vLLM server, at once. A low limit on open files lowers it."""
    request_timeout_s: PositiveFloat = 600.0
    """How long a call to the endpoint may take, or one to a vLLM server may [make no progress](vllm.md#timeouts)."""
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
    """Keep the model's reasoning out of the answer."""
    max_batch_sequences: PositiveInt | None = None
    """The most sequences that are decoded at once. Null is 256 on a CPU, and up to 1,024 by
    [a GPU's memory](gpu.md#memory)."""
    max_batch_tokens: PositiveInt | None = None
    """The most new tokens in one forward pass; a longer prompt is read in several. Null is 2,048 on a CPU, and up to
    8,192 by a GPU's memory."""
    kv_cache_gib: PositiveFloat | None = None
    """The most that the KV cache may grow to. Null is 4 GiB on a CPU, and on a GPU what the model leaves free. The
    states of recurrent layers take up to half of it. One sequence always gets its room."""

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
        unused = {key for backend in BACKENDS.values() for key in backend.keys} - set(BACKENDS[self.backend].keys)
        if self.backend == "vllm_http" and not self.vllm_cfg.urls:
            unused.add("api_key")
        # The configs in run folders of format 1 spell these values out, whatever the backend.
        spelled_out = {
            "max_batch_sequences": CPU_BATCH_SEQUENCES,
            "max_batch_tokens": CPU_BATCH_TOKENS,
            "vllm_cfg": VllmSettings(weight_transfer="folder"),
        }
        unused -= {key for key, value in spelled_out.items() if getattr(self, key) == value}
        yield from self.without_effect(f"with backend: {self.backend}", *sorted(unused))
        if self.colocated.enabled and (self.backend != "vllm_http" or self.vllm_cfg.urls):
            yield "colocated.enabled", "has no effect unless the run launches vLLM servers"
        if self.colocated.enabled and self.vllm_cfg.weight_transfer == "nccl":
            yield "vllm_cfg.weight_transfer", "cannot be nccl with colocated, as NCCL cannot send from a GPU to itself"
        if self.backend == "openai" and self.base_url is None:
            yield "base_url", "is required by the backend openai"
