"""One entry of `env.vf`: its rows, its worker, and an environment for each member of its group.

The worker first writes out the rows and its members' names, so that all is checked before a model loads. It then waits
until the launcher takes it over as a server. It keeps nothing between groups, so it can be restarted and replicated.
"""

import asyncio
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ramet.envs.runner import Runner
from ramet.errors import ConfigError
from ramet.gateway.group_server import GroupServer
from ramet.gateway.services import Services
from ramet.integrations.verifiers.runner import Member, VerifiersRunner
from ramet.integrations.verifiers.settings import VerifiersSettings
from ramet.integrations.verifiers.worker import files
from ramet.runtime import venvs
from ramet.runtime.coroutines import within
from ramet.runtime.processes.child import Command, Output, Process
from ramet.runtime.processes.jobs import job_variable
from ramet.runtime.servers.prewarmed import PrewarmedProcess
from ramet.runtime.servers.supervisor import Ports, ServerSpec

_LOADING_TIMEOUT_S = 3600
# A library that draws its rows from unseeded sets must still give the same ones when a run resumes.
_VARIABLES = {"PYTHONHASHSEED": "0", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


class VerifiersPackage:
    """`tokenizer` names the policy's, which only the `train` client of v1 reads."""

    def __init__(self, name: str, settings: VerifiersSettings, tokenizer: str) -> None:
        self.name = name
        self.settings = settings
        self._server = GroupServer(name, settings)
        self._job = {"name": name, "tokenizer": tokenizer, "settings": settings.model_dump(mode="json")}
        self._prewarmed = PrewarmedProcess(self._wake)

    async def describe(self, folder: Path, venv_dir: Path) -> dict[str, Member]:
        """The members by name. Their rows are written to `files.rows_file`."""
        self._folder = folder
        output = Output(self.name)
        if isinstance(python := self._python(), venvs.Requirements):
            python = await venvs.interpreter_for(python, venv_dir, output)
        output.quiet = True
        worker = await self._prewarmed.start(self._command(python, {}, folder=str(folder)), output.write)
        try:
            members = await within(_LOADING_TIMEOUT_S, self._members(worker, output))
        except TimeoutError as error:
            raise ConfigError(f"it did not load within {_LOADING_TIMEOUT_S} s. {output.tail()}") from error
        return {name: Member(**fields) for name, fields in members.items()}

    async def _members(self, worker: Process, output: Output) -> Any:
        while not (path := self._folder / files.MEMBERS).exists():
            if (await asyncio.wait([worker.exited], timeout=files.POLL_PERIOD_S))[0]:
                if (error := self._folder / files.ERROR).exists():
                    raise ConfigError(output.masked(json.loads(error.read_bytes())))
                raise ConfigError(f"loading {self.settings.environment_name} failed. {output.tail()}")
        return json.loads(path.read_bytes())

    def _wake(self, command: Command) -> None:
        files.publish(self._folder / files.PLACE, command.variables[files.PLACE_VARIABLE])

    def environments(self, members: Mapping[str, Member]) -> dict[str, Runner]:
        in_turns = self.settings.rollouts_per_episode > 1
        return {name: VerifiersRunner(name, each, self._server, in_turns=in_turns) for name, each in members.items()}

    def settings_of(self, member: Member) -> VerifiersSettings:
        whole = member.reads_reasoning and self.settings.parse_reasoning is None
        return self.settings.model_copy(update={"parse_reasoning": False}) if whole else self.settings

    def entries(self, gateway_url: str) -> Sequence[ServerSpec]:
        def command(python: Path, ports: Ports) -> Command:
            return self._command(python, {files.PLACE_VARIABLE: json.dumps([ports[self.name], gateway_url])})

        return [
            ServerSpec(
                self.name,
                command,
                self._python(),
                silence_timeout_s=self.settings.timeout_s,
                run=self._prewarmed.running,
            )
        ]

    async def connect(self, services: Services) -> None:
        self._server.connect(services)

    async def close(self) -> None:
        await self._prewarmed.close()
        await self._server.close()

    def _python(self) -> Path | venvs.Requirements:
        settings = self.settings
        if not settings.packages:
            return settings.venv / "bin" / "python" if settings.venv else Path(sys.executable)
        projects = [Path(each) for each in settings.packages if Path(each).is_absolute() and Path(each).is_dir()]
        lines = [f"-e {Path(each).as_uri()}" if Path(each) in projects else each for each in settings.packages]
        declared = (path.read_text("utf-8", "replace") for each in projects for path in each.glob("pyproject.toml"))
        return venvs.Requirements(settings.python or sys.executable, lines, fingerprint="\n".join(declared))

    def _command(self, python: Path, place: dict[str, str], **job: str) -> Command:
        source = self.settings.environment_name.partition(":")[0]
        beside = [str(Path(source).parent)] if source.endswith(".py") else []
        search_path = [self._server.folder_with_ramet, *beside, self.settings.variables.get("PYTHONPATH", "")]
        variables = _VARIABLES | self.settings.variables | place | job_variable(self._job | job)
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        return Command([python, "-P", "-m", "ramet.integrations.verifiers.worker"], variables)
