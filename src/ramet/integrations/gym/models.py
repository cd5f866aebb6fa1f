"""The model entries that bring an engine of their own, such as a shard's judge.

Gym's `genrm_model` imports vLLM and starts Ray whatever it is told, so Ramet serves that entry itself. A `vllm_model`
stays Gym's own server, in front of the engines that are started here.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ramet.engines.vllm.command import VllmServer
from ramet.errors import ConfigError
from ramet.integrations.gym.entries import MODELS, GymEntry
from ramet.integrations.gym.settings import KEY, GymSettings
from ramet.redaction import is_secret
from ramet.runtime.http.server import LOOPBACK
from ramet.runtime.processes.child import Command
from ramet.runtime.processes.jobs import job_variable
from ramet.runtime.servers.supervisor import Ports, ServerSpec

GENRM = "genrm_model"

_OURS = ("host", "port", "model")
# How vLLM would spread replicas over Ray. Here each replica is an engine of its own, on one node.
_PLACEMENT = ("distributed_executor_backend", "data_parallel_backend", "data_parallel_size", "data_parallel_size_local")


@dataclass(frozen=True, slots=True)
class HostedModel:
    """`count` engines, each on `gpus_each` GPUs. There are none if the entry names an endpoint."""

    entry: GymEntry
    settings: GymSettings
    count: int
    gpus_each: int
    arguments: Mapping[str, Any]
    variables: Mapping[str, Any]

    @classmethod
    def of(cls, entry: GymEntry, settings: GymSettings) -> Self | None:
        fields, is_genrm = entry.fields, entry.implementation == GENRM
        spins_up = entry.implementation == "vllm_model" and fields.get("spinup_server")
        if entry.kind != MODELS or not (is_genrm or spins_up):
            return None
        keys = ("vllm_serve_kwargs", "vllm_serve_env_vars") if is_genrm else ("server_args", "server_env")
        arguments, variables = (fields.get(key) or {} for key in keys)
        where = f"{KEY}.{entry.name}"
        if not (isinstance(fields.get("model"), str) and isinstance(arguments, dict) and isinstance(variables, dict)):
            raise ConfigError.at(where, f"it needs a model, and its {keys[0]} and {keys[1]} should be mappings")
        data, tensor, pipeline = (arguments.get(f"{kind}_parallel_size", 1) for kind in ("data", "tensor", "pipeline"))
        count = data if is_genrm else fields.get("router_dp_size", 1)
        if not all(type(size) is int and size > 0 for size in (count, tensor, pipeline)):
            raise ConfigError.at(where, "its parallel sizes should be whole numbers above 0")
        if not is_genrm and data != 1:
            raise ConfigError.at(where, "data_parallel_size must be 1; router_dp_size starts several engines")
        flags = {key: value for key, value in arguments.items() if key not in _PLACEMENT}
        for key in flags:
            if key in _OURS:
                raise ConfigError.at(where, f"{keys[0]}.{key} is set by the launcher")
            if is_secret(key):
                raise ConfigError.at(
                    where, f"{keys[0]}.{key} would show on a command line; use a variable in {keys[1]}"
                )
        if is_genrm and fields.get("base_url"):
            count = 0
        elif settings.spinup_backend == "local":
            count = tensor = pipeline = 1
        return cls(entry, settings, count, tensor * pipeline, flags, variables)

    @property
    def is_served_by_gym(self) -> bool:
        return self.entry.implementation != GENRM and self.settings.spinup_backend == "vllm"

    def urls(self, ports: Ports) -> list[str]:
        return [f"http://{LOOPBACK}:{ports[name]}/v1" for name in self._engine_names()]

    def servers(self) -> Iterator[ServerSpec]:
        """All but Gym's own server."""
        flags = [flag for key, value in self.arguments.items() for flag in _flags(key, value)]
        variables = {key: str(value) for key, value in self.variables.items()}
        venv = str(self.settings.vllm_venv) if self.settings.vllm_venv else None
        server = VllmServer(self.entry.fields["model"], flags, variables, venv, self.settings.vllm_package, "mp")
        for name in self._engine_names():
            yield server.entry(name, self.gpus_each)
        if not self.is_served_by_gym:
            gpus = self.count * (self.settings.spinup_backend == "local")
            yield ServerSpec(self.entry.name, self._own_server, port=self.entry.fields.get("port"), gpus=gpus)

    def _engine_names(self) -> list[str]:
        return [f"{self.entry.name}/engine{n}" for n in range(self.count) if self.settings.spinup_backend == "vllm"]

    def _own_server(self, python: Path, ports: Ports) -> Command:
        fields = self.entry.fields
        given = [fields["base_url"]] if isinstance(fields.get("base_url"), str) else fields.get("base_url") or []
        roles = ["principle"] * fields.get("supports_principle_role", True) + ["response_1", "response_2"]
        job = {
            "port": ports[self.entry.name],
            "model": fields["model"],
            "urls": self.urls(ports) if self.count else given,
            "api_key": fields.get("api_key"),
            "variables": fields.get("chat_template_kwargs") or {},
            "roles": roles if self.entry.implementation == GENRM else [],
        }
        return Command([python, "-P", "-m", "ramet.integrations.gym.model_server"], job_variable(job))


def _flags(key: str, value: Any) -> list[str]:
    flag = key.replace("_", "-")
    if value is None:
        return []
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{flag}", *(json.dumps(each) if isinstance(each, dict) else str(each) for each in values)]
