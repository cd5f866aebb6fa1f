"""`ramet serve` and `ramet status`."""

import asyncio
import logging
import os
import signal
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import count, repeat
from pathlib import Path
from typing import Any

from ramet.config.schema import NO_MODEL
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import BadInput, ConfigError, RequestFailed
from ramet.gateway.callers import Caller, UnrecordedCaller
from ramet.gateway.server import Gateway
from ramet.integrations.gym.entries import AGENTS, MODELS, POLICY, RESOURCES
from ramet.integrations.gym.serving.agent import AgentServer
from ramet.integrations.gym.serving.head import head_server, instance
from ramet.integrations.gym.serving.resources import ResourcesServer
from ramet.report.commentary import BiasWatch
from ramet.rewards.shaping.settings import ShapingSettings
from ramet.rollout.manager import RolloutManager
from ramet.runtime.encoding import loads
from ramet.runtime.http.client import Client
from ramet.runtime.http.server import TOKEN_VARIABLE, token_for
from ramet.runtime.servers.supervisor import answers
from ramet.session.hosting import SERVERS_FILE, start_servers
from ramet.session.manager import open_grader, open_models
from ramet.session.session import Session

logger = logging.getLogger(__name__)


class _LazyPolicy:
    """Loads the model when it is first needed, so that a resources server alone never imports torch."""

    def __init__(self, session: Session, stack: AsyncExitStack, grader: RolloutManager) -> None:
        self._session = session
        self._stack = stack
        self._grader = grader
        self._loaded = any(judge.is_policy for judge in session.config.judges.values())
        self._loading = asyncio.Lock()

    async def manager(self) -> RolloutManager:
        async with self._loading:
            if not self._loaded:
                name = self._session.config.policy.model_name
                # In a thread, since loading blocks and the other servers must go on answering.
                models = await asyncio.to_thread(asyncio.run, open_models(self._session, name, self._stack))
                self._grader.routes = {
                    key: replace(route, model=models.by_environment[key]) for key, route in self._grader.routes.items()
                }
                self._loaded = True
        return self._grader

    async def caller(self, body: dict[str, Any]) -> Caller:
        route = next(iter((await self.manager()).routes.values()))
        return UnrecordedCaller.of(
            body, route.model.open(ordered=False), self._session.config.policy.generation.training
        )


async def serve(session: Session, address: str, port: int, stack: AsyncExitStack) -> None:
    """Serves until it is interrupted or terminated. Gym's clients take no path, so each server has its own port."""
    token_for(address)
    folder = session.config.run_dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-")))
    folder.mkdir(parents=True, exist_ok=True)
    await start_servers(session, folder, stack, ordered=False)
    ports = count(port + 1) if port else repeat(0)
    config = session.config
    if config.changed("shaping"):
        logger.info("Served rewards are raw: shaping is applied by the run that trains on them.")
    grader = await open_grader(session.with_settings(shaping=ShapingSettings()), stack)
    for name, judge in {each.name: each for route in grader.routes.values() for each in route.judges}.items():
        judge.listener = BiasWatch(name, dict(judge.settings)).hear
    model, policy = config.policy.model_name, _LazyPolicy(session, stack, grader)
    instances = []

    async def start(name: str, kind: str, server: Any, **fields: Mapping[str, str]) -> None:
        url = await stack.enter_async_context(server.serving(address, next(ports)))
        instances.append(instance(name, kind, url, os.getpid(), **fields))

    for name in session.environments:
        timeout_s = config.env.named.get(name, EnvironmentSettings()).cohort_collection_timeout_s
        size = config.grpo.num_generations_per_prompt
        await start(name, RESOURCES, ResourcesServer(name, grader, group_size=size, cohort_timeout_s=timeout_s))
        if model != NO_MODEL:
            agent = AgentServer(
                name,
                policy.manager,
                model,
                config.policy.generation.training,
                group_size=size,
                cohort_timeout_s=timeout_s,
            )
            references = {
                "resources_server": {"type": RESOURCES, "name": name},
                "model_server": {"type": MODELS, "name": POLICY},
            }
            await start(f"{name}_simple_agent", AGENTS, agent, **references)
    if model != NO_MODEL:
        await start(POLICY, MODELS, Gateway(model, policy.caller))
    head = await stack.enter_async_context(head_server(instances, address, port))
    for each in instances:
        logger.info("%s: %s", each["process_name"], each["url"])
    logger.info("Ready. The head server is at %s", head)
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    await stopped.wait()


async def status(where: str) -> list[dict[str, Any]]:
    """The servers of a head server or of a run folder, each with its `status`."""
    try:
        instances = await _from_head(where) if "://" in where else loads((Path(where) / SERVERS_FILE).read_bytes())
        alive = await asyncio.gather(*map(_is_up, instances))
    except FileNotFoundError as error:
        raise ConfigError(f"{where} lists no servers: no run is in progress there, or it needs none") from error
    except (RequestFailed, OSError, BadInput, LookupError, TypeError) as error:
        raise ConfigError(f"cannot list the servers of {where}: {error}") from error
    return [
        each | {"status": "success" if up else "connection_error"} for each, up in zip(instances, alive, strict=True)
    ]


async def _is_up(server: dict[str, Any]) -> bool:
    """Behind a relay, which answers without the run's token only for itself, it is what the instance has reported."""
    return bool(server.get("up", True)) and await answers(server["url"])


async def _from_head(url: str) -> Any:
    head = Client(url, "the head server", token=os.environ.get(TOKEN_VARIABLE), timeout_s=5)
    try:
        return (await head.get("/server_instances")).json()
    finally:
        await head.close()
