"""A child process under a reaper, whose output goes line by line to a log."""

import asyncio
import logging
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TextIO, TypeAlias

from ramet.redaction import masked_error
from ramet.runtime.telemetry import opt_outs

logger = logging.getLogger(__name__)

Write: TypeAlias = Callable[[list[str]], None]

_REAPER = Path(__file__).with_name("reaper.py")
_LONGEST_LINE = 1 << 16
QUIET_VARIABLES = {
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


def under_reaper(command: Command, *, shares_input: bool = False) -> list[str | Path]:
    """The arguments that run the command for as long as their standard input stays open. It may read that too."""
    options = ["--share-input"] if shares_input else []
    return [sys.executable, "-I", "-S", _REAPER, *options, str(command.grace_s), *command.arguments]


@asynccontextmanager
async def running(command: Command, write: Write) -> AsyncIterator[Process]:
    """The command runs in a process group of its own. It and all that it started end with the block."""
    reaper = await asyncio.create_subprocess_exec(
        *under_reaper(command),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | opt_outs() | QUIET_VARIABLES | dict(command.variables),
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


@asynccontextmanager
async def pipe_to(write: Write) -> AsyncIterator[TextIO]:
    """A file for the output of a process that a library starts, and ends within the block."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source, os.fdopen(writing, "w") as sink:
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, source)
        lines = asyncio.create_task(_read_lines(reader, write))
        with closing(transport):
            try:
                yield sink
            finally:
                sink.close()
                await asyncio.wait([lines], timeout=1)


async def _follow(reaper: asyncio.subprocess.Process, write: Write) -> int:
    assert reaper.stdout is not None
    await _read_lines(reaper.stdout, write)
    return await reaper.wait()


async def _read_lines(reader: asyncio.StreamReader, write: Write) -> None:
    def emit(lines: list[bytes]) -> None:
        # A full disk must neither stop the reading, which would block the process, nor hide its exit code.
        with suppress(OSError):
            write([line.decode(errors="replace").rstrip() for line in lines])

    unfinished = b""
    while chunk := await reader.read(_LONGEST_LINE):
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        if len(unfinished) > _LONGEST_LINE:
            lines.append(unfinished)
            unfinished = b""
        emit(lines)
    if unfinished:
        emit([unfinished])
