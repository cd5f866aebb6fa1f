"""A section of `env` with `openenv`: a running server, or the replicas that its command starts."""

import os
import re
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from yarl import URL

from ramet.envs.loading import EnvironmentLoader
from ramet.envs.openenv.pool import Replica, SessionPool
from ramet.envs.openenv.runner import OpenEnvRunner
from ramet.envs.openenv.settings import PORT, OpenEnvSettings
from ramet.envs.openenv.translation import ActionSchema
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, RequestFailed
from ramet.gateway.services import DEFAULT_CONCURRENCY, Services
from ramet.providers.base import ProvidedEnvironment, Provider
from ramet.runtime.http.client import Client, within_file_limit
from ramet.runtime.processes.child import Command, Process, Write, running
from ramet.runtime.servers.ports import is_exposed
from ramet.runtime.servers.supervisor import Ports, ServerSpec

_SCHEMA_TIMEOUT_S = 60
_ACCESS_LINE = re.compile(r'INFO: +(connection (open|closed)|\S+ - "(WebSocket|GET) )')
"""Uvicorn writes several for every episode, which would bury all else."""


class OpenEnvProvider(Provider):
    def __init__(self, name: str, settings: EnvironmentSettings, loader: EnvironmentLoader) -> None:
        assert settings.openenv
        self._name = name
        self._key = f"env.{name}.openenv"
        self._route = settings
        self._settings: OpenEnvSettings = settings.openenv
        self._processes: dict[str, Process] = {}
        self._pool: SessionPool | None = None
        show = self._function(loader, "observation", "(observation, row)")
        parse = self._function(loader, "action", "(answer, observation)")
        self._runner = OpenEnvRunner(name, self._settings.reset, show, parse)
        self.environments = {name: ProvidedEnvironment(f"env.{name}", settings, self._runner, self._runner)}

    def _function(self, loader: EnvironmentLoader, setting: str, parameters: str) -> Callable[..., Any] | None:
        reference = getattr(self._settings, setting)
        if reference is None:
            return None
        return loader.load_function(f"{self._key}.{setting}", reference, parameters, self._route.timeout_s)

    @property
    def _launched(self) -> list[str]:
        count = self._settings.replicas if self._settings.command else 0
        return [self._name] if count == 1 else [f"{self._name}/{number}" for number in range(count)]

    def servers(self, gateway_url: str) -> Sequence[ServerSpec]:
        silence_s = self._route.timeout_s
        return [
            ServerSpec(name, partial(self._command, name), silence_timeout_s=silence_s, run=partial(self._run, name))
            for name in self._launched
        ]

    async def connect(self, services: Services) -> None:
        replicas = [Replica(name, services.urls[name], partial(self._stop, name)) for name in self._launched]
        if any(is_exposed(URL(replica.url).port or 0) for replica in replicas):
            reason = "its server listens on more than the loopback interface; give it --host 127.0.0.1"
            raise ConfigError.at(f"{self._key}.command", reason)
        if self._settings.url:
            replicas = [Replica(self._name, _http_url(self._settings.url))]
        schema = await self._action_schema(replicas[0])
        concurrency = within_file_limit(self._route.max_concurrency or DEFAULT_CONCURRENCY)
        self._pool = SessionPool(replicas, concurrency, self._route.timeout_s, services.fleet, self._settings.api_key)
        self._runner.connect(self._pool, schema)

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.close()

    async def _action_schema(self, replica: Replica) -> ActionSchema:
        client = Client(replica.url, replica.url, token=self._settings.api_key, timeout_s=_SCHEMA_TIMEOUT_S)
        try:
            schemas = (await client.get("/schema")).json()
        except RequestFailed as error:
            raise ConfigError.at(self._key, f"no OpenEnv server answers: {error}") from error
        finally:
            await client.close()
        if not isinstance(schemas, dict) or not isinstance(schemas.get("action"), dict):
            raise ConfigError.at(self._key, f"{replica.url}/schema describes no action: {schemas!r:.200}")
        return ActionSchema(schemas["action"])

    def _command(self, name: str, python: Path, ports: Ports) -> Command:
        port = str(ports[name])
        arguments = [word.replace(PORT, port) for word in self._settings.command]
        variables = {key: value.replace(PORT, port) for key, value in self._settings.variables.items()}
        return Command(arguments, {"ENABLE_WEB_INTERFACE": "false"} | variables, self._settings.folder)

    @asynccontextmanager
    async def _run(self, name: str, command: Command, write: Write) -> AsyncIterator[Process]:
        def write_others(lines: list[str]) -> None:
            write([line for line in lines if not _ACCESS_LINE.match(line)])

        async with running(command, write_others) as process:
            self._processes[name] = process
            yield process

    def _stop(self, name: str) -> None:
        """The launcher then starts it again."""
        process = self._processes[name]
        if not process.exited.done():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM)


def _http_url(url: str) -> str:
    """The server's root, which is given with or without the path of its WebSocket."""
    parsed = URL(url)
    scheme = parsed.scheme.replace("ws", "http")
    return str(parsed.with_scheme(scheme).with_path(parsed.path.removesuffix("/ws"))).rstrip("/")
