"""One entry of `env.vf`: its rows, its worker, and an environment for each member of its group.

The worker first writes out the rows and its members' names, so that all is checked before a model loads. It then waits
until the launcher takes it over as a server. It keeps nothing between groups, so it can be restarted and replicated.
"""

import asyncio
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from ramet.data.settings import SourceSettings
from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.errors import BadInput, ConfigError
from ramet.gateway.group_server import GroupServer
from ramet.gateway.services import Services
from ramet.integrations.verifiers.settings import VerifiersSettings
from ramet.integrations.verifiers.worker import files
from ramet.providers.base import Dataset, ProvidedEnvironment, Provider
from ramet.records import Row
from ramet.runtime import venvs
from ramet.runtime.coroutines import within
from ramet.runtime.files import replace_file
from ramet.runtime.processes.child import Command, Output, Process
from ramet.runtime.processes.jobs import job_variable
from ramet.runtime.servers.prewarmed import PrewarmedProcess
from ramet.runtime.servers.supervisor import Ports, ServerSpec

_LOADING_TIMEOUT_S = 3600
# A library that draws its rows from unseeded sets must still give the same ones when a run resumes.
_VARIABLES = {"PYTHONHASHSEED": "0", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
_IGNORED = {"prompt_file": "which makes its prompts from the row"}


@dataclass(frozen=True, slots=True)
class Member:
    """An environment as the worker describes it. `rows` counts those of each split."""

    together: bool
    required_fields: Sequence[str]
    rows: Mapping[str, int]
    reads_reasoning: bool = False
    """Whether its rubric looks for `<think>` tags in a reply's text."""
    seats: int = 1


class VerifiersRunner(Runner):
    def __init__(self, name: str, member: Member, server: GroupServer, *, in_turns: bool) -> None:
        self._name = name
        self._member = member
        self._server = server
        self._in_turns = in_turns
        self.scores_together = member.together
        self.seats = member.seats

    def check_row(self, row: Row) -> None:
        missing = [name for name in self._member.required_fields if name not in row]
        if missing:
            raise BadInput(f"a task needs the fields {missing}")

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        results, _ = await self._server.run(episodes, in_turns=self._in_turns, member=self._name)
        return results


class VerifiersProvider(Provider):
    """`tokenizer` names the policy's, which only the `train` client of v1 reads. `load` finds the `members`."""

    def __init__(self, name: str, settings: VerifiersSettings, tokenizer: str, members: Mapping[str, Member]) -> None:
        self.name = name
        self.settings = settings
        self._server = GroupServer(name, settings)
        self._job = {"name": name, "tokenizer": tokenizer, "settings": settings.model_dump(mode="json")}
        self._prewarmed = PrewarmedProcess(self._wake)
        self._provide(members)

    async def load(self, folder: Path) -> None:
        """Has the worker load the environment, and write its rows to the folder."""
        self._folder = folder
        output, python = Output(self.name), self._python()
        if isinstance(python, venvs.Requirements):
            python = await venvs.interpreter_for(python, venvs.default_cache(), output)
        output.quiet = True
        worker = await self._prewarmed.start(self._command(python, {}, folder=str(folder)), output.write)
        try:
            members = await within(_LOADING_TIMEOUT_S, self._members(worker, output))
        except TimeoutError as error:
            raise ConfigError(f"it did not load within {_LOADING_TIMEOUT_S} s. {output.tail()}") from error
        self._provide({name: Member(**fields) for name, fields in members.items()})

    async def _members(self, worker: Process, output: Output) -> Any:
        members, error = self._folder / files.MEMBERS, self._folder / files.ERROR
        while not members.exists():
            exited, _ = await asyncio.wait([worker.exited], timeout=files.POLL_PERIOD_S)
            if exited and error.exists():
                raise ConfigError(output.masked(json.loads(error.read_bytes())))
            if exited:
                raise ConfigError(f"loading {self.settings.environment_name} failed. {output.tail()}")
        return json.loads(members.read_bytes())

    def _wake(self, command: Command) -> None:
        replace_file(self._folder / files.PLACE, command.variables[files.PLACE_VARIABLE].encode())

    def _provide(self, members: Mapping[str, Member]) -> None:
        self.members, environments = members, {}
        for name, member in members.items():
            runner = VerifiersRunner(name, member, self._server, in_turns=self.settings.rollouts_per_episode > 1)
            settings = self.settings
            if member.reads_reasoning and settings.parse_reasoning is None:
                settings = settings.model_copy(update={"parse_reasoning": False})
            environments[name] = ProvidedEnvironment(f"env.vf.{self.name}", settings, runner, runner, _IGNORED)
        self.environments = environments

    def default_sources(self, split: str) -> list[SourceSettings]:
        return [SourceSettings(vf=self.name, split=split)] if self._has_rows(self.name, split) else []

    def datasets(self, source: SourceSettings, split: str) -> list[Dataset]:
        name, split = source.vf, source.split or split
        if name is None or not _is_within(name, self.name):
            return []
        if not self._has_rows(name, split):
            known = sorted(f"{key}[{each}]" for key, member in self.members.items() for each in member.rows)
            raise ConfigError(f"env.vf has no {split} rows of {name!r}; it has {', '.join(known) or 'none'}")
        path = files.rows_file(self._folder, split)
        if name != self.name:
            with path.open("rb") as rows, NamedTemporaryFile(suffix=".jsonl", dir=self._folder, delete=False) as part:
                part.writelines(line for line in rows if _is_within(json.loads(line)["task_source"], name))
            path = Path(part.name)
        return [Dataset(source.model_copy(update={"path": path, "split": split}))]

    def _has_rows(self, name: str, split: str) -> bool:
        return any(member.rows.get(split) for key, member in self.members.items() if _is_within(key, name))

    def servers(self, gateway_url: str) -> Sequence[ServerSpec]:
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


def _is_within(member: str, group: str) -> bool:
    return f"{member}/".startswith(f"{group}/")
