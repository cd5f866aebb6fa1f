"""A Ramet environment in a process of its own.

The whole group goes there in one call, and its episodes make their model calls back through the gateway. So tools,
user replies and group rewards all work as they do in process, and no token id ever leaves this one.
"""

import asyncio
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from ramet.envs.base import Environment, Episode, ManagedEpisode, Reward, managed
from ramet.envs.services import DEFAULT_CONCURRENCY, Services
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, NotScored, error_of
from ramet.fleet.launcher import Entry, Ports
from ramet.fleet.process import Command
from ramet.fleet.venvs import Needs, needs_of
from ramet.records import Score
from ramet.web.client import Client, within_file_limit

JOB_VARIABLE = "RAMET_ENVIRONMENT"

_MODEL_PACKAGES = ("torch", "transformers", "safetensors")


class RemoteEnvironment(Environment):
    def __init__(self, name: str, settings: EnvironmentSettings) -> None:
        self._name = name
        self._settings = settings
        self._needs = _needs(settings.requirements) if settings.requirements else None
        self._concurrency = within_file_limit(settings.max_concurrency or DEFAULT_CONCURRENCY, files_each=2)
        self._slots = asyncio.Semaphore(self._concurrency)
        self._entrance = asyncio.Lock()
        """One group takes its slots at a time, or several could each hold too few."""
        self._stack = AsyncExitStack()
        self._together = True

    @property
    def _scores_together(self) -> bool:
        return self._together

    def entries(self, gateway_url: str) -> Sequence[Entry]:
        search_path = sys.path
        if self._needs:
            # A folder with Ramet alone, as its own folder may hold every package of this interpreter.
            search_path = [self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-"))]
            Path(search_path[0], "ramet").symlink_to(Path(__file__).parents[1])
        settings = self._settings.model_dump(mode="json")

        def command(python: Path, ports: Ports) -> Command:
            job = {"name": self._name, "settings": settings, "port": ports[self._name], "gateway_url": gateway_url}
            variables = {JOB_VARIABLE: json.dumps(job), "PYTHONPATH": ":".join(search_path)}
            return Command([python, "-P", "-m", "ramet.serving.host"], variables)

        return [Entry(self._name, command, self._needs or Path(sys.executable))]

    async def connect(self, services: Services) -> None:
        self._services = services
        # The group's own deadline bounds the call, and knows when it only waits for the model.
        self._client = Client(services.urls[self._name], f"the server {self._name}", timeout_s=None)
        self._stack.push_async_callback(self._client.close)

    async def run_rollouts(self, episodes: Sequence[Episode]) -> Sequence[Reward | BaseException]:
        played = list(map(managed, episodes))
        async with AsyncExitStack() as stack:
            with ExitStack() as waiting:
                for episode in played:
                    waiting.enter_context(episode.away())
                async with self._entrance:
                    for _ in played[: self._concurrency]:
                        await stack.enter_async_context(self._slots)
            prompt = played[0].prompt
            request = {
                "row": played[0].row,
                "messages": prompt.messages,
                "tools": prompt.tools,
                "rollouts": [stack.enter_context(self._services.gateway.admitting(episode)) for episode in played],
                "indices": [episode.index for episode in played],
                "ordered": self._services.ordered,
            }
            body = (await self._client.post("/run_group", request)).json()
        results, self._together = body["results"], body["together"]
        return [_taken_over(episode, result) for episode, result in zip(played, results, strict=True)]

    async def close(self) -> None:
        await self._stack.aclose()


def _taken_over(episode: ManagedEpisode, result: dict[str, Any]) -> Score | NotScored:
    episode.close()
    if "messages" in result:
        episode.messages, episode.tool_errors = result["messages"], result["tool_errors"]
    return error_of(result.get("fault"), result["error"]) if result["error"] else Score(**result["score"])


def _needs(requirements: Path) -> Needs:
    needs = needs_of(requirements.parent) if requirements.name in ("requirements.txt", "pyproject.toml") else None
    if needs is None:
        raise ConfigError("has requirements that are not called requirements.txt or pyproject.toml")
    ours = [line for line in metadata.requires("ramet") or () if "extra ==" not in line]
    light = [line for line in ours if re.split(r"[^\w-]", line)[0] not in _MODEL_PACKAGES]
    return replace(needs, requirements=[*needs.requirements, *light])
