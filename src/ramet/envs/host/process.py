"""One process of the code host, as the run sees it.

Every call that is sent ends with a `done` or a `lost` event. A host that stays silent past the deadlines of its calls
is stuck where nothing can interrupt it, and is killed. Threads do the reading and the writing, so a stuck host never
blocks the run, and a call can also be made from code that is not async.
"""

import codecs
import logging
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from ramet.envs.host.marks import MARK, MARKS_SIZE, NO_CALL, WAITED
from ramet.envs.host.wire import OWN_PYTHONPATH, Event, Kind, Limit, Order
from ramet.errors import Bystander, NotScored, Outage, Runaway
from ramet.redaction import hidden, masked
from ramet.runtime.processes.child import Command, under_reaper

_POLL_S = 0.1
_MIN_GRACE_S = 0.5
_MAX_GRACE_S = 2
_EXIT_S = 5


@dataclass(eq=False, slots=True)
class HostCall:
    limit: Limit
    deliver: Callable[[Event], None]
    """Is called from another thread."""
    scores: bool = False
    is_running: bool = False
    is_on_loop: bool = False


@dataclass(frozen=True, slots=True)
class HostFailure:
    """Why a host is gone, and which calls may have caused that."""

    suspects: list[HostCall]
    exit: str | None
    """How it ended, or None if it was killed because it stopped answering."""
    only_waited: bool
    """Whether it was blocked without using the CPU, like async code that calls a server with a blocking client."""

    def error_for(self, call: HostCall | None, message: str) -> NotScored:
        """A call that scores is made again alone, so the culprit among several such suspects will be found."""
        if self.only_waited or not self.suspects:
            return Outage(message)
        if self.suspects == [call]:
            return Runaway(message)
        is_cleared_up = len(self.suspects) == 1 or all(each.scores for each in self.suspects)
        return Bystander(message) if is_cleared_up else Outage(message)

    def __str__(self) -> str:
        if self.exit is None and len(self.suspects) == 1:
            return f"{self.suspects[0].limit.complaint}, so its process was killed"
        names = " and ".join(sorted({call.limit.name for call in self.suspects})) or "the environment's code"
        return f"the process that ran {names} {self.exit or 'was killed, since it no longer answered'}"


class HostProcess:
    def __init__(self) -> None:
        self.failure: HostFailure | None = None
        self._calls: dict[int, HostCall] = {}
        self._numbers = count()
        self._lock = threading.RLock()
        self._outbox: SimpleQueue[tuple[Order, int, Any] | None] = SimpleQueue()
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        with tempfile.TemporaryFile() as file:
            file.truncate(MARKS_SIZE)
            self._mark = mmap.mmap(file.fileno(), MARKS_SIZE)
            MARK.pack_into(self._mark, 0, NO_CALL)
            socket.send_fds(self._socket, [b"."], [file.fileno()])
        with theirs:
            self._reaper = subprocess.Popen(
                under_reaper(Command([sys.executable, "-P", "-m", "ramet.envs.host"], grace_s=0)),
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                env=_variables(),
                start_new_session=True,
            )
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._writer = threading.Thread(target=self._write, name="ramet-host-writer", daemon=True)
        self._reader = threading.Thread(target=self._read, name="ramet-host-reader", daemon=True)
        self._writer.start()
        self._reader.start()

    def start_call(self, call: HostCall, operation: Callable[..., Any], arguments: tuple[Any, ...]) -> int:
        payload = pickle.dumps((operation, arguments, hidden()))
        with self._lock:
            number = next(self._numbers)
            if self.failure is not None:
                call.deliver(("lost", self.failure))
            else:
                self._calls[number] = call
                self.send("call", number, payload)
        return number

    def send(self, kind: Order, number: int, payload: Any = None) -> None:
        self._outbox.put((kind, number, payload))

    def close(self) -> None:
        """Blocks. A host that is idle gets the time to exit as a program does, and so to flush its files."""
        self._outbox.put(None)
        self._reader.join(_POLL_S if self._running() else _EXIT_S)
        self._kill()
        self._reader.join()

    def _running(self) -> list[HostCall]:
        with self._lock:
            return [call for call in self._calls.values() if call.is_running]

    def _suspects(self) -> list[HostCall]:
        """The call that the event loop was in, unless a thread was scoring. Else those that scored, or else all."""
        running = self._running()
        scoring = [call for call in running if call.scores]
        marked = self._calls.get(*MARK.unpack_from(self._mark))
        if marked is not None and marked.is_on_loop and all(call.is_on_loop for call in scoring):
            return [marked]
        return scoring or running

    def _write(self) -> None:
        with suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._connection.send(message)
            self._socket.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        try:
            while self._has_message():
                self._handle(*self._connection.recv())
            is_stuck = True
        except (EOFError, OSError, pickle.UnpicklingError):
            is_stuck = False
        self._kill()
        code = self._reaper.wait()
        with self._lock:
            suspects = self._suspects()
            (waited_s,) = WAITED.unpack_from(self._mark, MARK.size)
            only_waited = is_stuck and all(waited_s > call.limit.seconds / 2 for call in suspects)
            self.failure = HostFailure(suspects, None if is_stuck else _describe_exit(code), only_waited)
            calls, self._calls = self._calls, {}
        for call in calls.values():
            call.deliver(("lost", self.failure))
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()
        self._socket.close()
        self._mark.close()

    def _has_message(self) -> bool:
        """Polls are counted and not timed, so that a job that was suspended does not find its host overdue."""
        silent_s = 0.0
        while not self._connection.poll(_POLL_S):
            with self._lock:
                calls = self._running() or list(self._calls.values())
            silent_s = silent_s + _POLL_S if calls else 0
            if calls and silent_s > _with_grace(max(call.limit.seconds for call in calls)):
                return False
        return True

    def _handle(self, kind: Kind, number: int, payload: Any) -> None:
        if kind == "print":
            name, data = payload
            with suppress(Exception):  # The stream may be closed, or be anything that a program has put there.
                getattr(sys, name).write(masked(self._decoders[name].decode(data)))
        elif kind == "log":
            logging.getLogger(payload["name"]).handle(logging.makeLogRecord(payload))
        elif kind != "beat":
            with self._lock:
                call = self._calls.pop(number, None) if kind == "done" else self._calls.get(number)
            if call is not None:
                if kind == "running":
                    call.is_running = True
                    call.is_on_loop = payload
                call.deliver((kind, payload))

    def _kill(self) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()


def _variables() -> dict[str, str]:
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if "PYTHONPATH" in os.environ:
        variables[OWN_PYTHONPATH] = os.environ["PYTHONPATH"]
    return variables


def _with_grace(seconds: float) -> float:
    """Time for the host to end the call itself, but short of the group's deadline, which would not name the call."""
    return seconds + min(max(seconds / 2, _MIN_GRACE_S), _MAX_GRACE_S)


def _describe_exit(code: int) -> str:
    """The reaper reports a signal as a shell does."""
    if code - 128 in set(signal.Signals):
        return f"died of {signal.Signals(code - 128).name}"
    return f"exited with code {code}"
