"""One episode's sandbox, seen from outside. `supervisor.py` is the other side.

Whatever a program does is an `Outcome`. Only a sandbox that does not start, or has gone, is an `Outage`.
"""

import asyncio
import json
import math
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ramet.envs.bubblewrap import bare_python, bubblewrap, spare_user
from ramet.envs.workspace import supervisor
from ramet.envs.workspace.files import Files, write_files
from ramet.envs.workspace.output import MAX_OUTPUT_BYTES, Capture, Outcome
from ramet.envs.workspace.seccomp import system_call_filter
from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.errors import Outage
from ramet.runtime.coroutines import uninterrupted, within

_WALL_CLOCK_FACTOR = 3
_ANSWER_TIMEOUT_S = 60
_CLOSING_TIMEOUT_S = 10
_CAPABILITIES = ("CAP_SYS_ADMIN", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_KILL")
_SUPERVISOR = "/.supervisor.py"


@dataclass(frozen=True, slots=True)
class Job:
    command: Sequence[str]
    variables: Mapping[str, str]
    cpu_s: float | None
    max_chars: int
    is_check: bool = False
    """A check sees the hidden files, and its standard error is kept apart."""
    cpus: Sequence[int] = ()
    """Empty means all."""

    def line(self) -> bytes:
        cpu_s = self.cpu_s and math.ceil(self.cpu_s)
        job = {"command": self.command, "variables": self.variables, "cpu_s": cpu_s, "cpus": self.cpus}
        return json.dumps(job).encode() + b"\n"


class Workspace:
    """Building one starts its sandbox, which ends at `close`, or with this thread however that ends."""

    def __init__(self, settings: WorkspaceSettings, readable: Sequence[Path]) -> None:
        self._user = spare_user()
        with ExitStack() as stack:
            seccomp = stack.enter_context(_pipe_with(system_call_filter()))
            texts = _etc(self._user or 0)
            files = {path: stack.enter_context(_pipe_with(text.encode())) for path, text in texts.items()}
            command = self._command(settings, readable, seccomp, files)
            self._control, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._control.setblocking(False)
            with far_end:
                self._process = subprocess.Popen(
                    command,
                    stdin=far_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=(seccomp, *files.values()),
                    env={},
                    cwd="/",
                    start_new_session=True,
                )

    async def write(self, folder: str, files: Files) -> None:
        """Into a folder of `supervisor.PRIVATE`, in which no program has written."""
        root = await self._ask(supervisor.OPEN_FILES)
        with _closing(root):
            target = Path(f"/proc/self/fd/{root}", folder)
            await uninterrupted(asyncio.to_thread(write_files, target, files, self._user))

    async def listen(self) -> socket.socket:
        """A socket that listens on the sandbox's own loopback interface."""
        return socket.socket(fileno=await self._ask(supervisor.LISTEN))

    async def run(self, job: Job) -> Outcome:
        """Once this returns, all the processes that the job has started are gone."""
        link, far_end = socket.socketpair()
        link.setblocking(False)
        output, errors = (Capture(job.max_chars, lambda: _stop(link)) for _ in range(2))
        captures = [output, errors] if job.is_check else [output]
        async with AsyncExitStack() as stack:
            stack.enter_context(link)
            with far_end, Path(os.devnull).open("rb") as nothing, ExitStack() as pipes:
                ends = []
                for capture in captures:
                    ends.append(await stack.enter_async_context(capture.pipe()))
                    pipes.callback(os.close, ends[-1])
                request = supervisor.CHECK if job.is_check else supervisor.RUN
                self._send(request, [nothing.fileno(), ends[0], ends[-1], far_end.fileno()])
            status, is_late = await _follow(job, link)
            with suppress(TimeoutError):
                await within(_CLOSING_TIMEOUT_S, asyncio.gather(*(each.ended.wait() for each in captures)))
        if status is None:
            raise self._outage(captures[-1].text())
        if max(output.size, errors.size) > MAX_OUTPUT_BYTES:
            return Outcome(status, output.text(), errors.text(), "output")
        is_late = is_late or status == 128 + signal.SIGXCPU
        return Outcome(status, output.text(), errors.text(), "time" if is_late else None)

    async def close(self) -> None:
        with suppress(OSError):  # Closing is not enough if a fork of this process has the socket too.
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        try:
            if self._process.poll() is None:
                with suppress(TimeoutError), _closing(os.pidfd_open(self._process.pid)) as exit_event:
                    await within(_CLOSING_TIMEOUT_S, _readable(exit_event))
        finally:
            with self._process:
                self._process.kill()

    def _command(
        self, settings: WorkspaceSettings, readable: Sequence[Path], seccomp: int, files: Mapping[str, int]
    ) -> list[str]:
        options = ["--as-pid-1", "--hostname", "workspace", "--seccomp", str(seccomp)]
        for path, content in files.items():
            options += ["--perms", "0644", "--ro-bind-data", str(content), path]
        options += ["--ro-bind", supervisor.__file__, _SUPERVISOR]
        if self._user is None:
            # For any other id bubblewrap nests a second user namespace, which could mount nothing.
            options += ["--uid", "0", "--gid", "0"]
        for capability in _CAPABILITIES:
            options += ["--cap-add", capability]
        for folder in (*supervisor.FOLDERS, supervisor.HIDDEN, supervisor.PRIVATE):
            options += ["--dir", folder]
        limits = {
            "user": self._user,
            "memory_bytes": settings.memory_mib << 20,
            "disk_bytes": settings.disk_mib << 20,
            "max_files": settings.max_files,
            "max_processes": settings.max_processes,
        }
        return [*bubblewrap(readable, options), *bare_python(), _SUPERVISOR, json.dumps(limits)]

    def _send(self, request: bytes, descriptors: Sequence[int]) -> None:
        try:
            socket.send_fds(self._control, [request], descriptors)
        except OSError as error:
            raise self._outage(str(error)) from error

    async def _ask(self, request: bytes) -> int:
        self._send(request, [])
        try:
            await within(_ANSWER_TIMEOUT_S, _readable(self._control.fileno()))
            _, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
        except OSError as error:
            raise self._outage(str(error)) from error
        if not descriptors:
            raise self._outage("")
        return descriptors[0]

    def _outage(self, symptom: str) -> Outage:
        assert self._process.stderr is not None
        last_words = b""
        if not self._process.stderr.closed:
            os.set_blocking(self._process.stderr.fileno(), False)
            last_words = self._process.stderr.read() or b""
        lines = (last_words.decode(errors="replace") or symptom).strip().splitlines()
        return Outage(f"the sandbox of a workspace failed: {lines[-1] if lines else 'it has gone, or hangs':.300}")


def _etc(user: int) -> dict[str, str]:
    """With a name for the user, whose number differs between runs."""
    return {
        "/etc/hosts": "127.0.0.1 localhost workspace\n",
        "/etc/passwd": f"user:x:{user}:{user}::/tmp:/bin/sh\n",
        "/etc/group": f"user:x:{user}:\n",
    }


async def _follow(job: Job, link: socket.socket) -> tuple[int | None, bool]:
    """The exit status, or None if the sandbox failed, and whether the time ran out."""
    loop = asyncio.get_running_loop()
    is_late = False
    try:
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            await loop.sock_sendall(link, job.line())
            if await loop.sock_recv(link, 1) != supervisor.STARTED:
                return None, False
        try:
            async with asyncio.timeout(job.cpu_s and _WALL_CLOCK_FACTOR * job.cpu_s):
                await _readable(link.fileno())
        except TimeoutError:
            is_late = True
            _stop(link)
        except asyncio.CancelledError:  # A check may follow, beside which nothing of the model's may run.
            _stop(link)
            with suppress(OSError):
                await within(_CLOSING_TIMEOUT_S, _readable(link.fileno()))
            raise
        status = await within(_ANSWER_TIMEOUT_S, loop.sock_recv(link, 8))
    except OSError:
        return None, False
    return int(status) if status else None, is_late


def _stop(link: socket.socket) -> None:
    with suppress(OSError):
        link.shutdown(socket.SHUT_WR)


async def _readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _pipe_with(data: bytes) -> Iterator[int]:
    reading, writing = os.pipe()
    with _closing(writing):
        os.write(writing, data)
    with _closing(reading):
        yield reading
