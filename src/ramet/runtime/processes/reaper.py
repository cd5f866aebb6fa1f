"""Runs a command, and ends all its descendants once it exits or this process's standard input closes.

The kernel closes that pipe however the launcher ends, so nothing outlives even a SIGKILL. The command gets the grace
period to stop at SIGINT. With `--share-input` it reads that pipe itself, and first gets as long to stop at its end.
This file is run as a script, without `site`, and imports only the standard library.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_PEER_CLOSED = getattr(select, "POLLRDHUP", 0)
"""Some event loops give a process a socket, and not a pipe."""


def main(grace_s: float, command: list[str], *, shares_input: bool) -> int:
    launcher = os.getppid()
    # A descendant that leaves the process group then falls to us, not to init.
    _prctl(_SET_CHILD_SUBREAPER, 1)
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    stops = []
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stops.append(True))
    try:
        child = subprocess.Popen(
            command,
            stdin=None if shares_input else subprocess.DEVNULL,
            process_group=0,
            preexec_fn=lambda: _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
        )
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        return 127

    events = select.poll()
    events.register(0, select.POLLHUP | _PEER_CLOSED if shares_input else select.POLLIN)
    events.register(wake, select.POLLIN)
    # A fork of the launcher can hold the pipe open, hence the look at the parent too.
    while child.poll() is None and not stops and os.getppid() == launcher:
        ready = dict(events.poll(1000))
        if 0 in ready:
            break
        if ready:
            os.read(wake, 512)
    if shares_input and not stops:
        _wait_for_end(child, grace_s)
    if child.poll() is None:
        _signal_group(child.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(grace_s)
    _signal_group(child.pid, signal.SIGKILL)
    code = child.wait()
    _kill_adopted()
    return code if code >= 0 else 128 - code


def _wait_for_end(child: "subprocess.Popen[bytes]", grace_s: float) -> None:
    """Whoever talks to the command may never see its exit code, so a failure is said in its output."""
    with suppress(subprocess.TimeoutExpired, OSError):
        code = child.wait(grace_s)
        if code:
            print(f"exited with code {code if code > 0 else 128 - code}", file=sys.stderr, flush=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _kill_adopted() -> None:
    deadline = time.monotonic() + 5
    with suppress(ChildProcessError):  # No child is left.
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for stat in Path("/proc").glob("[0-9]*/stat"):
                with suppress(OSError, IndexError):
                    if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(stat.parent.name), signal.SIGKILL)
            time.sleep(0.01)


if __name__ == "__main__":
    is_shared = sys.argv[1] == "--share-input"
    grace, *arguments = sys.argv[2 if is_shared else 1 :]
    sys.exit(main(float(grace), arguments, shares_input=is_shared))
