"""A Ramet environment in its own process."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from ramet.envs.mcp.toolset import episode_limit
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
        extras = ["mcp"] if settings.mcp_servers else []
        self._needs = _needs(settings.requirements, extras) if settings.requirements else None
        # Episodes queue for MCP sessions here, since no batch or deadline of the run knows of a queue in the server.
        self._sessions = episode_limit(settings.mcp_servers)
        at_once = min(filter(None, (settings.max_concurrency, self._sessions)), default=None)
        self._server = GroupServer(name, settings.model_copy(update={"max_concurrency": at_once}))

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
        in_turns = self._sessions is not None and len(episodes) > self._sessions
        results, self.scores_together = await self._server.run(episodes, in_turns=in_turns)
        return results

    async def close(self) -> None:
        await self._server.close()


def _needs(requirements: Path, extras: Sequence[str]) -> Requirements:
    needs = needs_of(requirements.parent) if requirements.name in ("requirements.txt", "pyproject.toml") else None
    if needs is None:
        raise ConfigError("has requirements that are not called requirements.txt or pyproject.toml")
    lines = metadata.requires("ramet") or []
    ours = [line for line in lines if "extra ==" not in line]
    ours += [line.partition(";")[0] for line in lines for extra in extras if re.search(f"extra == .{extra}.$", line)]
    light = [line for line in ours if re.split(r"[^\w-]", line)[0] not in _MODEL_PACKAGES]
    return replace(needs, requirements=[*needs.requirements, *light])
