"""The keys under `env.nemo_gym` that divide it into shards. They never reach Gym."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from ramet.settings import Settings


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
