"""The code host's event loop, which answers the run's calls.

A call is a function of this package and its arguments. `running` is sent before any user code runs for it, so the run
knows which call to suspect if this process falls silent or dies.
"""

import asyncio
import faulthandler
import gc
import io
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any

from ramet.envs.host.marks import MarkingLoop, call_number
from ramet.envs.host.scoring import Scorer
from ramet.envs.host.wire import OWN_PYTHONPATH, Kind, Portable, plain
from ramet.errors import Outage
from ramet.records import Row
from ramet.redaction import hiding
from ramet.runtime.clock import Clock
from ramet.runtime.references import Finder, blaming
from ramet.runtime.terminal import guard_library_logs

logger = logging.getLogger(__name__)

_BEAT_S = 0.2
_BLOCKED_S = 3
_IDLE_SHARE = 0.1
_ATOMIC_BYTES = 8192

current_request: ContextVar["HostRequest"] = ContextVar("request")


class Worker:
    def __init__(self, connection: Connection, loop: MarkingLoop) -> None:
        self.loop = loop
        self.finder = Finder()
        self.scorer = Scorer(self.loop)
        self.episodes: dict[int, Any] = {}
        self.rows: dict[int, Row] = {}
        self.is_loading = False
        self._missed_beats = self._idle_beats = 0
        self.loop_thread = threading.get_ident()
        self._objects: dict[int, Any] = {}
        self._connection = connection
        self._sending = threading.RLock()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._questions: dict[int, asyncio.Future[bytes]] = {}
        self._question_numbers = count()

    def serve(self) -> None:
        """Until the run hangs up."""
        self.loop.add_reader(self._connection.fileno(), self._receive)
        self._beat()
        threading.Thread(target=self._name_blockers, name="ramet-watch", daemon=True).start()
        self.scorer.run_loop()

    def send(self, kind: Kind, number: int = 0, payload: Any = None) -> None:
        with self._sending, suppress(OSError):  # The run is gone, and the reaper is about to end this process.
            self._connection.send((kind, number, payload))

    def load(self, handle: int, build: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self.is_loading = True
        try:
            self._objects[handle], description = build(self, *arguments)
        finally:
            self.is_loading = False
            self._missed_beats = 0
        return description

    def loaded(self, handle: int) -> Any:
        if handle not in self._objects:
            raise Outage("the environment's code failed to load again, after its process had ended")
        return self._objects[handle]

    def hold_row(self, key: int, row: Row) -> bytes:
        """Keep an episode's row for its reward function, and give the copy that a `HeldRow` needs."""
        self.rows[key] = row
        try:
            return pickle.dumps(row)
        except Exception:
            return pickle.dumps(plain(row))

    async def ask(self, call: int, question: Any) -> Any:
        number = next(self._question_numbers)
        reply = self._questions[number] = self.loop.create_future()
        try:
            self.send("ask", call, (number, pickle.dumps(question)))
            return pickle.loads(await reply)
        except asyncio.CancelledError:
            self.send("withdraw", call, number)  # Or a reply that nobody reads would be trained on.
            raise
        finally:
            del self._questions[number]

    def _beat(self) -> None:
        self.loop.call_later(_BEAT_S, self._beat)
        self._missed_beats = self._idle_beats = 0
        self.loop.mark_waited(0)
        self.loop_thread = threading.get_ident()
        self.send("beat")

    def _name_blockers(self) -> None:
        """The run's watchdog cannot see this process's event loop."""
        named: set[CodeType] = set()
        while True:
            before = time.process_time()
            time.sleep(_BEAT_S)
            self._idle_beats += time.process_time() - before < _IDLE_SHARE * _BEAT_S
            self.loop.mark_waited(self._idle_beats * _BEAT_S)
            self._missed_beats += 1
            if self._missed_beats * _BEAT_S < _BLOCKED_S or self.is_loading:
                continue
            frame = sys._current_frames().get(self.loop_thread)
            if frame is not None and frame.f_code not in named:
                named.add(frame.f_code)
                message = "The event loop is blocked in %s (%s, line %d), which holds up all environments' code."
                logger.warning(message, frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)
                self._missed_beats = 0

    def _receive(self) -> None:
        try:
            kind, number, payload = self._connection.recv()
        except (EOFError, OSError):
            self.loop.remove_reader(self._connection.fileno())
            self.scorer.stop_loop()
            return
        if kind == "call":
            context = copy_context()
            context.run(call_number.set, number)
            self._tasks[number] = self.loop.create_task(self._answer(number, payload), context=context)
        elif kind == "cancel" and number in self._tasks:
            self.loop.call_soon(self._tasks[number].cancel)  # Once it has begun, or it would never answer.
        elif kind == "forget":
            self.rows.pop(number, None)
            if number in self.episodes:
                self.episodes.pop(number).state.clear()
        elif kind == "reply" and number in self._questions and not self._questions[number].done():
            self._questions[number].set_result(payload)

    async def _answer(self, number: int, payload: bytes) -> None:
        request = HostRequest(self, number)
        current_request.set(request)
        try:
            operation, arguments, secrets = pickle.loads(payload)
            with hiding(secrets, errors_only=True):
                async with request.limit(None, ""):
                    data = pickle.dumps((await operation(request, *arguments), None))
        except BaseException as error:
            data = pickle.dumps((None, Portable(error)))
        del self._tasks[number]
        self.send("done", number, data)


class HostRequest(Clock):
    """One call of the run's. As a clock, it pauses the run's deadlines while the call waits for a thread."""

    def __init__(self, worker: Worker, number: int) -> None:
        super().__init__()
        self.worker = worker
        self._number = number

    def announce(self) -> None:
        """Just before the user's code runs. Tells whether it does so on the event loop."""
        self.worker.send("running", self._number, threading.get_ident() == self.worker.loop_thread)

    def ask(self, *question: Any) -> Awaitable[Any]:
        return self.worker.ask(self._number, question)

    @contextmanager
    def holding(self, deadline: asyncio.Timeout) -> Iterator[None]:
        self.worker.send("waiting", self._number)
        try:
            yield
        finally:
            self.announce()


@dataclass(frozen=True, slots=True)
class HeldRow:
    """A row in which a tool or an agent may have left anything. The run only passes it on, and never opens it."""

    key: int
    copy: bytes

    def __reduce__(self) -> tuple[Callable[[int, bytes], Row], tuple[int, bytes]]:
        return _held_row, (self.key, self.copy)


def _held_row(key: int, copy: bytes) -> Row:
    """The row itself in the host that holds it, and the copy in any other process."""
    request = current_request.get(None)
    rows = request.worker.rows if request else {}
    return rows[key] if key in rows else pickle.loads(copy)


async def load(
    request: HostRequest, handle: int, key: str, reference: str, build: Callable[..., Any], *more: Any
) -> Any:
    """`build` gives an object, which stays here under `handle`, and what the run has to know of it."""
    with blaming(key, reference):
        return request.worker.load(handle, build, more)


async def ping(request: HostRequest) -> None:
    return


class _Logged(logging.Handler):
    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker

    def emit(self, record: logging.LogRecord) -> None:
        traceback = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
        fields = {"name": record.name, "levelno": record.levelno, "levelname": record.levelname}
        self._worker.send("log", payload=fields | {"msg": record.getMessage(), "exc_text": traceback})


class _Printed(io.RawIOBase):
    """Goes to the run's stream of this name, which a progress display or a notebook may have replaced."""

    def __init__(self, worker: Worker, name: str) -> None:
        self._worker = worker
        self._name = name
        self._pid = os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A fork may have inherited the connection's lock while it was held.
            return os.write(2, data)
        piece = bytes(data[:_ATOMIC_BYTES])  # An interrupt must not leave half a message behind.
        self._worker.send("print", payload=(self._name, piece))
        return len(piece)


def main() -> None:
    # The connection comes as standard output, and moves out of the way of whatever a library writes there.
    with socket.socket(fileno=os.dup(1)) as run:
        run.setblocking(True)
        _, (mark,), _, _ = socket.recv_fds(run, 1, 1)
        worker = Worker(Connection(run.detach()), MarkingLoop(mark))
    os.close(mark)
    del os.environ["PYTHONPATH"]  # Another Python that the user's code runs would fail on this one's library.
    if OWN_PYTHONPATH in os.environ:
        os.environ["PYTHONPATH"] = os.environ.pop(OWN_PYTHONPATH)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(all_threads=False)
    guard_library_logs()
    ours = logging.getLogger("ramet")
    ours.addHandler(_Logged(worker))
    ours.setLevel(logging.INFO)
    ours.propagate = False
    for name in ("stdout", "stderr"):
        stream = io.BufferedWriter(_Printed(worker, name))
        setattr(sys, name, io.TextIOWrapper(stream, "utf-8", "backslashreplace", line_buffering=True))
    gc.freeze()  # Exiting need not walk what was imported so far.
    worker.serve()
