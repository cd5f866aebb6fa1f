"""A v1 environment's config, in which nothing leaves this machine unless the user's own config says so."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import verifiers.v1 as vf
from pydantic import BaseModel, ValidationError
from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL
from verifiers.v1.runtimes import RuntimeConfig, runtime_is_local

from ramet.errors import ConfigError
from ramet.integrations.verifiers.worker import harness
from ramet.integrations.verifiers.worker.base import NO_HOSTED_MODEL

_RUNTIMES = RuntimeConfig.__origin__


def resolve(module: str, given: dict[str, Any], taskset: dict[str, Any] | None = None) -> Any:
    """`taskset` is laid over that section of the user's config."""
    sys.modules[harness.ID] = harness
    values = deepcopy(given)
    values["taskset"] = {**(values.get("taskset") or {}), **(taskset or {}), "id": module}
    for name, agent in _validated(values):
        if isinstance(agent, vf.AgentConfig):
            values[name] = _local_agent(name, agent, values.get(name) or {}, vf.default_agent_harness(module))
    config = _validated(values)
    for path, section in _sections(config, ()):
        key = _key(path)
        if isinstance(section, vf.BaseClientConfig) and _is_hosted(section) and not _has(given, (*path, "base_url")):
            raise ConfigError(f"{key}.base_url: is required, since the library's default is a hosted service")
        if isinstance(section, _RUNTIMES) and not runtime_is_local(section) and not _has(given, (*path, "type")):
            raise ConfigError(f"{key}.type: is {section.type}, a hosted sandbox. Set it, to that or to another runtime")
        if isinstance(section, vf.RetryConfig) and _has(given, path) and section != vf.RetryConfig():
            raise ConfigError(f"{key}: has no effect, as rollout_failure decides about retries")
    return config


def _local_agent(name: str, agent: Any, given: dict[str, Any], default_harness: Any) -> dict[str, Any]:
    values = {"retries": vf.RetryConfig().model_dump()} | given
    local = _has(given, ("runtime", "type")) or runtime_is_local(agent.runtime)
    if not local:
        values["runtime"] = {"type": "subprocess"}
    chosen = agent.harness or default_harness
    # The library falls back on `bash`, which runs whatever commands the model writes.
    plain = chosen.id == "null" or (agent.harness is None and chosen.id == "bash")
    if plain and not _has(given, ("harness", "id")):
        here = not local or isinstance(agent.runtime, vf.SubprocessConfig)
        values["harness"] = (given.get("harness") or {}) | {"id": harness.ID if here else "null"}
    elif not local and vf.load_harness(chosen).EXECUTES_CODE:
        raise ConfigError(
            f"environment_config.{name}.runtime.type: is required, because the harness {chosen.id} may run what the "
            "model writes. `docker` isolates that, `subprocess` does not, and `prime` is a hosted sandbox"
        )
    return values


def _validated(values: dict[str, Any]) -> Any:
    try:
        # Agents of one episode run side by side, so that their calls can share a batch.
        return vf.resolve_env_config({"max_concurrent_agents": None} | deepcopy(values))
    except ValidationError as error:
        problems = (f"{_key(each['loc'])}: {each['msg']}" for each in error.errors())
        raise ConfigError("; ".join(problems)) from error


def _key(path: tuple[Any, ...]) -> str:
    return ".".join(["environment_config", *map(str, path)])


def _is_hosted(client: Any) -> bool:
    return bool(client.base_url == DEFAULT_PRIME_INFERENCE_URL or client.base_url.endswith(NO_HOSTED_MODEL))


def _sections(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, BaseModel):
        yield path, value
    for key, item in _children(value).items():
        yield from _sections(item, (*path, key))


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, list):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, BaseModel | dict) else {}


def _has(values: Any, path: tuple[Any, ...]) -> bool:
    for key in path:
        if key not in _children(values):
            return False
        values = _children(values)[key]
    return True
