"""The environments that a config names directly under `env`."""

import shutil
import sys

from ramet.envs.host.wire import Limit
from ramet.envs.loading import EnvironmentLoader
from ramet.envs.references import blaming
from ramet.envs.runner import Runner
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError
from ramet.gateway.agents import Agent, AgentRunner, program_agent
from ramet.gateway.remote import RemoteRunner
from ramet.gateway.services import DEFAULT_CONCURRENCY
from ramet.integrations.gym.resources import AttachedResources
from ramet.runtime.http.client import within_file_limit

_PROGRAMS_AT_ONCE = 16


class PythonLoader(EnvironmentLoader):
    def _build(self, name: str, key: str, settings: EnvironmentSettings) -> Runner:
        if settings.server:
            return RemoteRunner(name, settings)
        if settings.url:
            return AttachedResources(name, settings)
        if settings.agent:
            reward = self.load_reward(key, settings)
            default = DEFAULT_CONCURRENCY if isinstance(settings.agent, str) else _PROGRAMS_AT_ONCE
            concurrency = within_file_limit(settings.max_concurrency or default, files_each=4)
            agent = self._agent(name, settings.agent, concurrency, settings.timeout_s)
            return AgentRunner(agent, concurrency, reward, together=bool(settings.group_reward))
        return super()._build(name, key, settings)

    def _agent(self, name: str, agent: str | list[str], concurrency: int, timeout_s: float) -> Agent:
        key = f"env.{name}.agent"
        with blaming(key, agent if isinstance(agent, str) else agent[0]):
            if isinstance(agent, str):
                return self._code.agent(key, Limit(agent, timeout_s), concurrency)
            program = sys.executable if agent[0] == "python" else shutil.which(agent[0])
            if program is None:
                raise ConfigError("is not a program that can be run")
            return program_agent(name, [program, *agent[1:]])
