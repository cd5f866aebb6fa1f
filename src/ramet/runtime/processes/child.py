"""A child process under a reaper, whose output goes line by line to a log."""

import asyncio
import logging
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TypeAlias

from ramet.redaction import masked_error

logger = logging.getLogger(__name__)

Write: TypeAlias = Callable[[list[str]], None]

_REAPER = Path(__file__).with_name("reaper.py")
_LONGEST_LINE = 1 << 16
_QUIET_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True, slots=True)
class Command:
    """Anyone on the machine can read `arguments`, so a secret belongs in `variables`."""

    arguments: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    grace_s: float = 3
    """How long it has to stop at SIGINT, before it is killed."""


@dataclass(slots=True)
class Output:
    """Takes the lines of a named process, without their secrets, and keeps the last ones.

    They also go to its file, to `forward`, and unless it is `quiet`, to the logger with the prefix `(name)`.
    """

    name: str
    path: Path | None = None
    _: KW_ONLY
    quiet: bool = False
    forward: Write = lambda _: None
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=20))

    def write(self, lines: Iterable[str]) -> None:
        lines = list(map(self.masked, lines))
        self.last_lines += lines
        self.forward(lines)
        if not self.quiet:
            for line in lines:
                logger.info("(%s) %s", self.name, line)
        if self.path is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines)

    def tail(self) -> str:
        lines = "".join(f"\n  ({self.name}) {line:.500}" for line in self.last_lines)
        where = f" (all are in {self.path})" if self.path else ""
        return f"Its last lines{where}:{lines}" if lines else "It wrote nothing."

    def masked(self, line: str) -> str:
        return masked_error(line.removeprefix(f"({self.name}) "))  # Gym's servers write the name themselves.


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    """The reaper's."""
    exited: "asyncio.Task[int]"
    """Gives the exit code, once every descendant has ended and all output has been read."""


def under_reaper(command: Command) -> list[str | Path]:
    """The arguments that run the command for as long as their standard input stays open."""
    return [sys.executable, "-I", "-S", _REAPER, str(command.grace_s), *command.arguments]


@asynccontextmanager
async def running(command: Command, write: Write) -> AsyncIterator[Process]:
    """The command runs in a process group of its own. It and all that it started end with the block."""
    reaper = await asyncio.create_subprocess_exec(
        *under_reaper(command),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | _QUIET_VARIABLES | dict(command.variables),
        cwd=command.folder,
        start_new_session=True,
    )
    assert reaper.stdin is not None
    exited = asyncio.create_task(_follow(reaper, write))
    try:
        yield Process(reaper.pid, exited)
    finally:
        reaper.stdin.close()
        await asyncio.wait([exited], timeout=command.grace_s + 10)
        exited.cancel()


async def run(command: Command, write: Write) -> int:
    async with running(command, write) as process:
        return await asyncio.shield(process.exited)


async def _follow(reaper: asyncio.subprocess.Process, write: Write) -> int:
    def emit(lines: list[bytes]) -> None:
        # A full disk must neither stop the reading, which would block the process, nor hide its exit code.
        with suppress(OSError):
            write([line.decode(errors="replace").rstrip() for line in lines])

    assert reaper.stdout is not None
    unfinished = b""
    while chunk := await reaper.stdout.read(_LONGEST_LINE):
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        if len(unfinished) > _LONGEST_LINE:
            lines.append(unfinished)
            unfinished = b""
        emit(lines)
    if unfinished:
        emit([unfinished])
    return await reaper.wait()
