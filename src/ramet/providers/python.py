"""An environment that is written for Ramet: a reward function, a class, a built-in grader or an agent."""

import logging
from collections.abc import Sequence

from ramet.envs.builtin.settings import BUILT_IN
from ramet.envs.loading import EnvironmentLoader
from ramet.envs.runner import Runner
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError
from ramet.gateway.agents import AgentRunner, CheckedAgentRunner, WorkspaceAgentRunner, program_agent, sandboxed_agent
from ramet.gateway.remote import RemoteRunner
from ramet.gateway.services import DEFAULT_CONCURRENCY, Services
from ramet.providers.base import ProvidedEnvironment, Provider
from ramet.runtime.http.client import within_file_limit
from ramet.runtime.references import blaming
from ramet.runtime.servers.supervisor import ServerSpec

logger = logging.getLogger(__name__)

_PROGRAMS_AT_ONCE = 16
_IGNORED_BY_AGENTS = {
    "system_prompt": "whose agent gets only the row",
    "prompt_file": "which makes its prompts from the row",
}


class PythonProvider(Provider):
    """One section of `env`. Without a loader it can only have a server of its own, and its rows go unchecked."""

    def __init__(self, name: str, settings: EnvironmentSettings, loader: EnvironmentLoader | None) -> None:
        key = f"env.{name}"
        if settings.server or loader is None:
            with blaming(f"{key}.requirements", str(settings.requirements)):
                self._runner: Runner = RemoteRunner(name, settings)
        elif settings.agent:
            self._runner = _agent_runner(name, settings, loader)
        else:
            self._runner = loader.load(name, settings)
        row_checker = self._runner
        if loader and settings.server and settings.type in BUILT_IN:
            row_checker = _local_grader(name, settings, loader) or row_checker
        ignored = _IGNORED_BY_AGENTS if settings.agent else {}
        self.environments = {name: ProvidedEnvironment(key, settings, self._runner, row_checker, ignored)}
        self.needs_gateway = isinstance(self._runner, RemoteRunner | AgentRunner)

    def servers(self, gateway_url: str) -> Sequence[ServerSpec]:
        return self._runner.servers(gateway_url) if isinstance(self._runner, RemoteRunner) else ()

    async def connect(self, services: Services) -> None:
        if isinstance(self._runner, RemoteRunner | AgentRunner):
            await self._runner.connect(services)

    async def close(self) -> None:
        if self.needs_gateway:  # The loader closes what it has built.
            await self._runner.close()


def _local_grader(name: str, settings: EnvironmentSettings, loader: EnvironmentLoader) -> Runner | None:
    """Its server may have packages, or a sandbox, that this machine lacks."""
    try:
        return loader.load(name, settings.model_copy(update={"server": False}))
    except ConfigError as error:
        logger.warning("The rows of %s are checked only as they are drawn. In this process, %s", name, error)
        return None


def _agent_runner(name: str, settings: EnvironmentSettings, loader: EnvironmentLoader) -> Runner:
    reward = loader.load_reward(name, settings)
    agent = settings.agent
    assert agent
    default = DEFAULT_CONCURRENCY if isinstance(agent, str) else _PROGRAMS_AT_ONCE
    concurrency = within_file_limit(settings.max_concurrency or default, files_each=4)
    together = bool(settings.group_reward)
    if isinstance(agent, str):
        play = loader.load_agent(f"env.{name}.agent", agent, settings.timeout_s, concurrency)
        return AgentRunner(play, concurrency, reward, together=together)
    workspaces = loader.load_workspaces(name, settings)
    if workspaces is None:
        return AgentRunner(program_agent(name, agent), concurrency, reward, together=together)
    play = sandboxed_agent(name, agent, workspaces)
    runner = CheckedAgentRunner if settings.has_check else WorkspaceAgentRunner
    return runner(play, concurrency, reward, together=together, within=workspaces)
