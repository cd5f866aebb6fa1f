"""The workspaces of one environment, as its tools and as its reward.

A sandbox starts when its episode first needs it. A slot is held only while a program runs, and no program with a slot
waits for the model, so an episode can queue for one without leaving the batch barrier.
"""

import asyncio
import errno
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ramet.envs.bubblewrap import NoSandbox
from ramet.envs.runner import ManagedEpisode, Runner
from ramet.envs.tools import ServerToolError, ToolError
from ramet.envs.workspace.check import Check
from ramet.envs.workspace.files import STARTING_FIELD, check_row, files_in_row, find_program, needed_by, normalised
from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.envs.workspace.slots import slot
from ramet.envs.workspace.supervisor import FOLDERS, HIDDEN_FILES, WORKSPACE
from ramet.envs.workspace.workspace import Job, Workspace
from ramet.errors import BadInput, ConfigError, Outage
from ramet.records import Row, Score, Tool
from ramet.runtime.clock import deadlines_paused
from ramet.runtime.coroutines import run_async
from ramet.runtime.http.client import raise_file_limit

_TOOLS = {
    "python": ("code", "Run a Python script in /workspace, and see what it prints. Files are kept, variables are not."),
    "shell": ("command", "Run a shell command in /workspace, and see its output. Files are kept, processes are not."),
}
_MAX_SOURCE_BYTES = 120_000
"""The kernel's limit on one argument is a little higher."""
_VARIABLES = {
    "HOME": "/tmp",
    "USER": "user",
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    # Threads count as processes, and their arenas as memory.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",
}
# Before Linux 5.14, the limit on processes counted all of the user's. 0x2000 is ST_NOSYMFOLLOW.
_TRIAL = """
import os
if not os.fork(): os._exit(0)
os.wait()
if not os.statvfs("/workspace").f_flag & 0x2000: exit("this kernel cannot mount with nosymfollow")
"""


class Workspaces:
    """A `Toolset`. Raises `ConfigError` if no workspace can run here."""

    def __init__(self, name: str, settings: WorkspaceSettings) -> None:
        self.settings = settings
        self._key = f"env.{name}.workspace"
        self._python = normalised(find_program(f"{self._key}.python", settings.python or "python"))
        self._readable = [*needed_by(self._python), *settings.readable]
        self.variables = _VARIABLES | {"PATH": f"{self._python.parent}:/usr/local/bin:/usr/bin:/bin"}
        self._check = Check(f"{self._key}.check", settings, self._readable, self.variables) if settings.check else None
        self._open: dict[ManagedEpisode, Workspace] = {}
        self._one_call: dict[ManagedEpisode, asyncio.Lock] = {}
        run_async(self._try_out())
        raise_file_limit()

    async def list_tools(self) -> Sequence[Tool]:
        return [_schema(name) for name in dict.fromkeys(self.settings.tools)]

    async def start(self, episode: ManagedEpisode) -> Sequence[Tool]:
        check_row(self.settings, episode.row)
        return await self.list_tools()

    async def call(self, episode: ManagedEpisode, name: str, arguments: dict[str, Any]) -> str:
        interpreter = str(self._python) if name == "python" else _shell()
        command = [interpreter, "-c", _source_in(name, arguments)]
        job = Job(command, self.variables, self.settings.timeout_s, self.settings.max_output_chars)
        async with self._turn(episode) as cpus:
            workspace = await self.workspace_of(episode)
            outcome = await workspace.run(replace(job, cpus=cpus))
        if not outcome.status and not outcome.exceeded:
            return outcome.output or "[no output]"
        text = f"{outcome.output.rstrip()}\n[The program {outcome.ending}.]".lstrip("\n")
        if outcome.exceeded:
            raise ServerToolError(text)
        return text

    async def score(self, episode: ManagedEpisode, answer: str) -> Score:
        """Run the check, after which the workspace is gone."""
        assert self._check is not None
        try:
            async with self._turn(episode) as cpus:
                workspace = await self.workspace_of(episode)
                await workspace.write(HIDDEN_FILES, self._check.files(episode.row, answer))
                return self._check.score(await workspace.run(replace(self._check.job, cpus=cpus)))
        finally:
            await self.release(episode)

    async def workspace_of(self, episode: ManagedEpisode, readable: Sequence[Path] = ()) -> Workspace:
        """`readable` counts only in the first call for an episode."""
        if episode not in self._open:
            self._open[episode] = Workspace(self.settings, [*self._readable, *readable])
            try:
                await self._fill(self._open[episode], episode.row)
            except BaseException:
                await self.release(episode)
                raise
        return self._open[episode]

    async def release(self, episode: ManagedEpisode) -> None:
        self._one_call.pop(episode, None)
        if episode in self._open:
            await self._open.pop(episode).close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.release, list(self._open)))

    @asynccontextmanager
    async def _turn(self, episode: ManagedEpisode) -> AsyncIterator[list[int]]:
        """The episode's timeout is paused: it would make an outage of a slow program, which has a limit of its own."""
        with deadlines_paused():
            async with self._one_call.setdefault(episode, asyncio.Lock()), slot(self.settings.num_processes) as cpus:
                yield cpus

    async def _fill(self, workspace: Workspace, row: Row) -> None:
        folder = {".": self.settings.files} if self.settings.files else {}
        try:
            await workspace.write(FOLDERS[WORKSPACE], {**folder, **files_in_row(row, STARTING_FIELD)})
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise BadInput("the starting files exceed the workspace's disk_mib or max_files") from error
            raise

    async def _try_out(self) -> None:
        async with AsyncExitStack() as stack:
            try:
                workspace = Workspace(self.settings, self._readable)
                stack.push_async_callback(workspace.close)
                await self._fill(workspace, {})
                await self._try_programs(workspace)
            except BadInput as error:
                raise ConfigError.at(f"{self._key}.files", str(error)) from error
            except (NoSandbox, Outage, OSError) as error:
                needs = "Linux, bubblewrap, and root or user namespaces"
                raise ConfigError.at(self._key, f"needs {needs}, and cannot run here: {error}") from error

    async def _try_programs(self, workspace: Workspace) -> None:
        trial = Job([str(self._python), "-c", _TRIAL], self.variables, 60, 300, is_check=True)
        outcome = await workspace.run(trial)
        if outcome.status:
            raise ConfigError.at(self._key, f"cannot run {self._python} in its sandbox: {outcome.errors.strip()}")
        if self._check:
            await workspace.write(HIDDEN_FILES, self._check.files({}, ""))
            program = self._check.job.command[0]
            lookup = replace(self._check.job, command=["/bin/sh", "-c", 'test -x "$(command -v "$0")"', program])
            if not program.startswith(WORKSPACE) and (await workspace.run(lookup)).status:
                raise ConfigError.at(self._check.key, f"{program} is not a program that the sandbox can run")


class CheckRunner(Runner):
    """Plays the episodes with the workspace's tools, and scores them by its check."""

    scores_again = False

    def __init__(self, workspaces: Workspaces) -> None:
        self._workspaces = workspaces

    async def score(self, episode: ManagedEpisode) -> Score:
        return await self._workspaces.score(episode, episode.answer)


def _schema(name: str) -> Tool:
    parameter, description = _TOOLS[name]
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _source_in(name: str, arguments: Any) -> str:
    parameter, _ = _TOOLS[name]
    if not isinstance(arguments, dict) or list(arguments) != [parameter] or not isinstance(arguments[parameter], str):
        raise ToolError(f"wrong arguments for {name}: it takes only {parameter}, a string")
    source: bytes = arguments[parameter].encode(errors="replace")
    if len(source) > _MAX_SOURCE_BYTES or b"\0" in source:
        raise ToolError(f"{parameter} can have at most {_MAX_SOURCE_BYTES} bytes, and no NUL character")
    return source.decode()


def _shell() -> str:
    return "/bin/bash" if Path("/bin/bash").exists() else "/bin/sh"
