"""The first process of a workspace's sandbox. It holds the disk, and starts each program in namespaces of its own.

    supervisor ── monitor ── │ init ── program
                             │ a new PID and mount namespace

A program has no capabilities, sees none of the processes on the left, and leaves nothing running. Only a check sees
`/check`. The supervisor ends when its standard input closes, and the kernel then frees the processes and the disk.

A request is one byte on that socket. To run a program it brings four descriptors: the standard streams, and a link.
The caller writes the job to the link as a line of JSON, and reads `+` once all is set up, and then the exit status.
Shutting the link down kills the program. This file is run as a script, and imports only the standard library.
"""

import ctypes
import json
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

RUN, CHECK, OPEN_FILES, LISTEN = b"r", b"c", b"f", b"l"
STARTED = b"+"
WORKSPACE, HIDDEN, PRIVATE = "/workspace", "/check", "/.private"
OWN_FILES = ".ramet"
"""The folder, in `HIDDEN` or /tmp, for what Ramet gives a check or an agent."""
# Where in `PRIVATE` the files of each folder lie.
FOLDERS = {WORKSPACE: "disk/workspace", "/tmp": "disk/tmp", "/dev/shm": "disk/shm"}
HIDDEN_FILES = "check"

_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _NO_SYMLINKS, _BIND, _RECURSIVE = 1, 2, 4, 32, 256, 4096, 16384
_NEW_MOUNTS, _NEW_IPC, _NEW_PIDS = 0x20000, 0x8000000, 0x20000000
_SET_DUMPABLE = 4
_DETACH = 2
_DISK = "disk"
_CAPABILITIES_VERSION = 0x20080522
_OWN_PROCESSES = 3
"""The supervisor, the monitor and init, which count if the program has their user."""
_OWN_INODES = 1 + len(FOLDERS)


def _system_call(name: str, *arguments: object) -> None:
    encoded = [os.fsencode(each) if isinstance(each, str | Path) else each for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*encoded):
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def _mount(source: str | Path, target: str | Path, flags: int = 0, kind: str = "", options: str = "") -> None:
    _system_call("mount", source, target, kind, ctypes.c_ulong(flags | _NO_SUID | _NO_DEVICES), options)


def _cover(target: str, folder: Path) -> None:
    """Put the folder in the target's place. What the sandbox shows there, such as a venv in /tmp, stays in sight."""
    for shown in Path(target).iterdir():
        place = folder / shown.name
        if shown.is_dir():
            place.mkdir(exist_ok=True)
        elif not place.exists():
            place.touch()
        _mount(shown, place, _BIND | _RECURSIVE)
    _mount(folder, target, _BIND | _RECURSIVE)


def _fork(function: Callable[[], int]) -> int:
    child = os.fork()
    if child:
        return child
    status = 1
    try:
        status = function()
    except Exception as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode())
    finally:
        os._exit(status)


def _exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


class Supervisor:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._user: int | None = settings["user"]
        self._control = socket.socket(fileno=0)
        self._from_check = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._monitors: set[int] = set()

    def serve(self) -> None:
        self._prepare()
        while True:
            readable, _, _ = select.select([self._control, self._from_check], [], [])
            request, descriptors, _, _ = socket.recv_fds(readable[0], 1, 4)
            self._monitors = {monitor for monitor in self._monitors if not os.waitpid(monitor, os.WNOHANG)[0]}
            if readable[0] is self._from_check:
                # The check may have imported the model's code, so its requests are not trusted.
                if len(descriptors) == 4 and len(self._monitors) <= self._settings["max_processes"]:
                    self._start(descriptors, is_check=False)
            elif not request:
                return
            elif request in (RUN, CHECK):
                self._start(descriptors, is_check=request == CHECK)
            else:
                descriptors = [self._descriptor_for(request)]
                socket.send_fds(self._control, [request], descriptors)
            for descriptor in descriptors:
                os.close(descriptor)

    def _prepare(self) -> None:
        _system_call("prctl", _SET_DUMPABLE, 0, 0, 0, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.umask(0o022)
        _mount("tmpfs", PRIVATE, kind="tmpfs", options="mode=755")
        os.chdir(PRIVATE)
        Path(_DISK).mkdir()
        self._mount_disk(_DISK)
        for folder in FOLDERS.values():
            Path(folder).mkdir()
            if self._user is not None:
                os.chown(folder, self._user, self._user)
        Path(HIDDEN_FILES, OWN_FILES).mkdir(parents=True)
        address = Path(HIDDEN_FILES, OWN_FILES, "socket")
        self._from_check.bind(str(address))
        address.chmod(0o666)

    def _mount_disk(self, target: str) -> None:
        size, inodes = self._settings["disk_bytes"], self._settings["max_files"] + _OWN_INODES
        _mount("tmpfs", target, kind="tmpfs", options=f"size={size},nr_inodes={inodes}")

    def _descriptor_for(self, request: bytes) -> int:
        if request == OPEN_FILES:
            return os.open(PRIVATE, os.O_RDONLY)
        return socket.create_server(("127.0.0.1", 0)).detach()

    def _start(self, descriptors: list[int], *, is_check: bool) -> None:
        self._monitors.add(_fork(lambda: self._monitor(descriptors, is_check)))

    def _monitor(self, descriptors: list[int], is_check: bool) -> int:
        *streams, link = descriptors
        self._from_check.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        _system_call("unshare", _NEW_PIDS | _NEW_MOUNTS | _NEW_IPC)
        init = _fork(lambda: self._init(link, is_check))
        events = select.poll()
        events.register(link, select.POLLRDHUP)
        events.register(os.pidfd_open(init), select.POLLIN)
        events.poll()
        os.kill(init, signal.SIGKILL)
        # This returns only once every process of the namespace has gone.
        code = _exit_code(os.waitpid(init, 0)[1])
        with suppress(OSError):
            os.write(link, b"%d" % code)
        return 0

    def _init(self, link: int, is_check: bool) -> int:
        # If the machine runs out of memory, the kernel ends the program and not the run.
        Path("/proc/self/oom_score_adj").write_text("1000")
        _mount("proc", "/proc", _READ_ONLY, kind="proc")
        if is_check:
            self._arrange_for_check()
        else:
            self._arrange()
        _system_call("umount2", PRIVATE, _DETACH)
        program = _fork(lambda: self._become_program(link))
        while True:
            child, status = os.wait()
            if child == program:
                return _exit_code(status)

    def _arrange(self) -> None:
        for target, folder in FOLDERS.items():
            _cover(target, Path(folder))
        os.chdir(WORKSPACE)

    def _arrange_for_check(self) -> None:
        """Nothing that the model has made is in its way: not a file in /tmp, nor a link to an expected output."""
        _cover(WORKSPACE, Path(FOLDERS[WORKSPACE]))
        _mount("", WORKSPACE, _BIND | _REMOUNT | _NO_SYMLINKS)
        self._mount_disk(_DISK)
        for target in FOLDERS.keys() - {WORKSPACE}:
            folder = Path(FOLDERS[target])
            folder.mkdir()
            folder.chmod(0o1777)
            _cover(target, folder)
        _cover(HIDDEN, Path(HIDDEN_FILES))
        _mount("", HIDDEN, _BIND | _REMOUNT | _READ_ONLY)
        os.chdir(HIDDEN)

    def _become_program(self, link: int) -> int:
        os.setsid()
        self._drop_privileges()
        with socket.socket(fileno=link) as caller, caller.makefile("rb") as lines:
            job = json.loads(lines.readline())
            self._set_limits(job["cpu_s"])
            if job["cpus"]:
                os.sched_setaffinity(0, job["cpus"])
            caller.sendall(STARTED)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(job["command"][0], job["command"], job["variables"])
        except OSError as error:
            os.write(2, f"cannot run {job['command'][0]}: {error.strerror}\n".encode())
            return 127

    def _drop_privileges(self) -> None:
        """Bubblewrap has set `no_new_privs`, so that no later program regains any."""
        if self._user is not None:
            os.setgroups([])
            os.setgid(self._user)
            os.setuid(self._user)
        _system_call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)())

    def _set_limits(self, cpu_s: int | None) -> None:
        limits = {
            resource.RLIMIT_AS: self._settings["memory_bytes"],
            resource.RLIMIT_NPROC: self._settings["max_processes"] + (_OWN_PROCESSES if self._user is None else 0),
            resource.RLIMIT_NOFILE: 1024,
            resource.RLIMIT_MSGQUEUE: 0,
            resource.RLIMIT_CORE: 0,
        }
        for kind, value in limits.items():
            _lower_limit(kind, value, value)
        if cpu_s:
            _lower_limit(resource.RLIMIT_CPU, cpu_s, cpu_s + 1)  # The first sends SIGXCPU, which tells the cause.


def _lower_limit(kind: int, soft: int, hard: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    if ceiling != resource.RLIM_INFINITY:
        soft, hard = min(soft, ceiling), min(hard, ceiling)
    resource.setrlimit(kind, (soft, hard))


if __name__ == "__main__":
    Supervisor(json.loads(sys.argv[1])).serve()
