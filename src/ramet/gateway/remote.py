"""A Ramet environment in its own process."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError
from ramet.gateway.group_server import GroupServer
from ramet.gateway.services import Services
from ramet.runtime.processes.child import Command
from ramet.runtime.processes.jobs import job_variable
from ramet.runtime.servers.supervisor import Ports, ServerSpec
from ramet.runtime.venvs import Requirements, needs_of

_MODEL_PACKAGES = ("torch", "transformers", "safetensors")


class RemoteRunner(Runner):
    def __init__(self, name: str, settings: EnvironmentSettings) -> None:
        self._name = name
        self._settings = settings
        self._needs = _needs(settings.requirements) if settings.requirements else None
        self._server = GroupServer(name, settings)

    def servers(self, gateway_url: str) -> Sequence[ServerSpec]:
        search_path = [self._server.folder_with_ramet] if self._needs else sys.path
        settings = self._settings.model_dump(mode="json")

        def command(python: Path, ports: Ports) -> Command:
            job = {"name": self._name, "settings": settings, "port": ports[self._name], "gateway_url": gateway_url}
            variables = job_variable(job) | {"PYTHONPATH": ":".join(search_path)}
            return Command([python, "-P", "-m", "ramet.gateway.environment_server"], variables)

        python = self._needs or Path(sys.executable)
        return [ServerSpec(self._name, command, python, silence_timeout_s=self._settings.timeout_s)]

    async def connect(self, services: Services) -> None:
        self._server.connect(services)

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        results, self.scores_together = await self._server.run(episodes)
        return results

    async def close(self) -> None:
        await self._server.close()


def _needs(requirements: Path) -> Requirements:
    needs = needs_of(requirements.parent) if requirements.name in ("requirements.txt", "pyproject.toml") else None
    if needs is None:
        raise ConfigError("has requirements that are not called requirements.txt or pyproject.toml")
    ours = [line for line in metadata.requires("ramet") or () if "extra ==" not in line]
    light = [line for line in ours if re.split(r"[^\w-]", line)[0] not in _MODEL_PACKAGES]
    return replace(needs, requirements=[*needs.requirements, *light])
