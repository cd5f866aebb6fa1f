from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ramet.engines.settings import VLLM_PACKAGE
from ramet.envs.route_settings import RouteSettings
from ramet.errors import Problem
from ramet.settings import AnyPath, Conflicts, Settings, Url, folder_of, map_leaves, near_config

KEY = "env.nemo_gym"
_RAY_KEYS = ("ray_namespace", "ray_gpu_nodes", "ray_num_gpus_per_node", "placement_timeout_s")
RUN_KEYS = ("routing", "startup_timeout_s", "silence_timeout_s", *_RAY_KEYS)
"""Those that hold for all shards together."""

_PATH_KEYS = ("nemo_gym_log_dir", "search_dirs", "venv", "vllm_venv")
# Gym's own top-level keys that Ramet honours, or that its servers read.
_GYM_KEYS = (
    *("disallowed_ports", "port_range_low", "port_range_high", "server_spinup_timeout_seconds", "uv_venv_dir"),
    *("skip_verification", "skip_verification_reward", "ray_head_node_address", "cache_dir", "results_dir"),
    *("hf_token", "observability_enabled", "model_call_capture_dir", "nemo_gym_log_dir"),
)


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("should not repeat a name")
    return names


Name: TypeAlias = Annotated[str, Field(min_length=1)]
Names: TypeAlias = Annotated[list[Name], AfterValidator(_distinct)]
Port: TypeAlias = Annotated[int, Field(ge=1, le=65535)]


class ShardSettings(Settings):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
    """The shard's name in logs, metrics and errors."""
    config_paths: Annotated[list[Name], Field(min_length=1)] | None = None
    """Its Gym files."""
    environments: Names | None = None
    """Its entries of `env` and `env.vf`. A Python environment runs there as with `server: true`."""
    inherited_overlays: Names | None = None
    """The overlays that it owns. An overlay is a key under `env.nemo_gym` whose value is a mapping."""
    overrides: dict[str, Any] | None = None
    """Merged into its config last. Ramet's own keys, such as `venv` and `timeout_s`, may stand here too."""
    replicas: PositiveInt = 1
    """How many instances it has. Several are labelled `name/0`, `name/1` and so on."""
    actor_cpus: PositiveFloat = 8
    """The CPUs that Ray reserves for each instance."""
    actor_gpus: NonNegativeInt = 0
    """The GPUs that are reserved for each instance, besides those of its judges."""
    port_range_low: Port | None = None
    """The lowest port of its servers."""
    port_range_high: Port | None = None
    """The highest port of its servers."""


class ShardsSettings(Settings):
    """The keys under `env.nemo_gym` that divide it into shards. They never reach Gym."""

    shards: Annotated[list[ShardSettings], Field(min_length=1)] | None = None
    """The environment shards. Null beside `config_paths` turns inherited ones off."""
    common_inherited_overlays: Names | None = None
    """The overlays that every shard gets."""
    common_overrides: dict[str, Any] | None = None
    """Merged into every shard's config, before its own `overrides`."""
    allowed_duplicate_entries: Names | None = None
    """The model entries that several shards may each start. `policy_model` always may be."""
    placement_strategy: Literal["STRICT_SPREAD", "SPREAD", "PACK", "STRICT_PACK", "LOCAL"] | None = None
    """How Ray places the instances. Null is `STRICT_SPREAD`, a node for each. `LOCAL` runs them here, without Ray."""


SHARDING_KEYS = tuple(ShardsSettings.model_fields)


def _with_paths(values: Any, keys: Collection[str]) -> Any:
    def absolute(path: object) -> object:
        return str(folder_of(path) / Path(path).expanduser()) if isinstance(path, str) and path else path

    if not isinstance(values, dict):
        return values
    found = {key: map_leaves(value, absolute) if key in keys else value for key, value in values.items()}
    return found | ({"python": near_config(values["python"])} if values.get("python") else {})


def _anchored_shard(shard: Any) -> Any:
    if isinstance(shard, dict) and isinstance(shard.get("config_paths"), list):
        paths = [near_config(path) if isinstance(path, str) else path for path in shard["config_paths"]]
        shard = shard | {"config_paths": paths}
    if isinstance(shard, dict) and "overrides" in shard:
        shard = shard | {"overrides": _with_paths(shard["overrides"], _PATH_KEYS)}
    return shard


class GymSettings(RouteSettings):
    """Any other key describes shards, or is laid over the Gym config as on Gym's command line."""

    model_config = ConfigDict(extra="allow")

    config_paths: list[Annotated[str, BeforeValidator(near_config)]] | None = None
    """Gym's YAML files: beside this config, or under a search root. [Shards](environment-shards.md) name their own."""
    search_dirs: list[AnyPath] = Field(default_factory=list)
    """Roots for Gym's relative paths. They come before `NEMO_GYM_EXTRA_ROOTS`, the working directory and Gym itself."""
    venv: AnyPath | None = None
    """A venv that has `nemo-gym`, for all servers. Null builds venvs from their requirements."""
    python: Annotated[str, BeforeValidator(near_config)] | None = None
    """The version or the interpreter that venvs are built on. Null takes what Gym or the server asks for."""
    package: str = "nemo-gym==0.7.0"
    """What is installed in place of a server's reference to a Gym checkout that is not there."""
    launch_simple_agent: bool = False
    """Run Gym's `simple_agent` itself. By default Ramet plays that part in process, which is much faster."""
    attach: dict[str, Url] = Field(default_factory=dict)
    """Entries that are running already, as `name: URL`."""
    head_url: Url | None = None
    """The head server of a running Gym, which gives the config. Nothing is then launched."""
    spinup_backend: Literal["vllm", "local"] = "vllm"
    """The engine of a model entry that starts one. `local` is Ramet's own, on one device, in place of vLLM and all
    its arguments."""
    vllm_venv: AnyPath | None = None
    """A venv that has vLLM, for those engines. Null builds one from `vllm_package`."""
    vllm_package: str = VLLM_PACKAGE
    """What is installed for them."""
    routing: Literal["least_in_flight", "round_robin"] = "least_in_flight"
    """Which replica of a shard gets the next group."""
    startup_timeout_s: PositiveFloat = 1800.0
    """How long the instances of shards may take to start."""
    silence_timeout_s: PositiveFloat = 30.0
    """An instance that has not reported for this long is replaced."""
    placement_timeout_s: PositiveFloat = 180.0
    """How long a Ray cluster may take to find room for the instances."""
    ray_namespace: str = "nemo_gym"
    """The Ray namespace of their actors."""
    ray_gpu_nodes: Annotated[list[str], Field(min_length=1)] | None = None
    """The ids, addresses or host names of the nodes whose GPUs they may take. Null allows all."""
    ray_num_gpus_per_node: PositiveInt = 8
    """The most GPUs that one instance may ask for."""

    @model_validator(mode="before")
    @classmethod
    def _anchor_paths(cls, values: Any) -> Any:
        """Those that no field takes in, so that the saved config finds the same files."""
        if not isinstance(values, dict):
            return values
        values = _with_paths(values, ["nemo_gym_log_dir"])
        if isinstance(values.get("shards"), list):
            values["shards"] = list(map(_anchored_shard, values["shards"]))
        if "common_overrides" in values:
            values["common_overrides"] = _with_paths(values["common_overrides"], _PATH_KEYS)
        return values

    @property
    def is_sharded(self) -> bool:
        return any(key in (self.model_extra or {}) for key in SHARDING_KEYS)

    def conflicts(self) -> Conflicts:
        extra = self.model_extra or {}
        if not extra.get("shards"):
            yield from self.without_effect("without shards", *RUN_KEYS)
        elif self.head_url:
            yield "head_url", "cannot be combined with shards"
        elif extra.get("placement_strategy") == "LOCAL":
            yield from self.without_effect("with placement_strategy: LOCAL", *_RAY_KEYS)
        if self.spinup_backend == "local":
            yield from self.without_effect("with spinup_backend: local", "vllm_venv", "vllm_package")
        elif self.vllm_venv:
            yield from self.without_effect("with vllm_venv", "vllm_package")
        if self.head_url:
            yield from self.without_effect("with head_url", "config_paths", "venv", "python", "package")
        elif not self.config_paths and not self.model_extra:
            yield "config_paths", "is required"
        if self.venv:
            yield from self.without_effect("with venv", "python", "package")


def unused_keys(keys: Iterable[str], mentioned: str, entries: Iterable[str]) -> dict[str, Problem]:
    """The problem with each top-level key that is neither Gym's own nor interpolated in the text `mentioned`."""
    known = [*GymSettings.model_fields, *SHARDING_KEYS, *_GYM_KEYS]
    problems = {}
    for key in sorted(set(keys).difference(known)):
        is_interpolated = f"${{{key}" in mentioned or f"select:{key}" in mentioned
        if key.startswith("policy_") or not is_interpolated:
            (nearest,) = get_close_matches(key, [*known, *entries], 1, 0)
            problems[key] = Problem(f"{KEY}.{key}", f"nothing uses this key; did you mean {nearest}?")
    return problems
