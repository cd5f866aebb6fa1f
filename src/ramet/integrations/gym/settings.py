from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from ramet.engines.settings import VLLM_PACKAGE
from ramet.envs.route_settings import RouteSettings
from ramet.integrations.gym.shard_settings import SHARDING_KEYS
from ramet.settings import AnyPath, Conflicts, Url, folder_of, map_leaves, near_config

KEY = "env.nemo_gym"
_RAY_KEYS = ("ray_namespace", "ray_gpu_nodes", "ray_num_gpus_per_node", "placement_timeout_s")
RUN_KEYS = ("routing", "startup_timeout_s", "silence_timeout_s", *_RAY_KEYS)
"""Those that hold for all shards together."""

_PATH_KEYS = ("nemo_gym_log_dir", "search_dirs", "venv", "vllm_venv")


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
