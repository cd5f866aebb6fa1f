"""The code host's event loop, which answers the run's calls.

A call is a function of this package and its arguments. `running` is sent before any user code runs for it, so the run
knows whom to suspect if this process falls silent or dies.
"""

import asyncio
import faulthandler
import io
import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from ramet.clock import Clock
from ramet.envs.host.scoring import Scorer
from ramet.envs.host.wire import Kind, Portable, unpacked
from ramet.envs.references import Finder, blaming
from ramet.errors import Outage
from ramet.terminal import guard_library_logs

_BEAT_S = 0.2
_ATOMIC_BYTES = 8192

current_request: ContextVar["Request"] = ContextVar("request")


class Worker:
    def __init__(self, connection: Connection) -> None:
        self.loop = asyncio.new_event_loop()
        self.finder = Finder()
        self.scorer = Scorer(self.loop)
        self.episodes: dict[int, Any] = {}
        self._objects: dict[int, Any] = {}
        self._connection = connection
        self._sending = threading.RLock()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._questions: dict[int, asyncio.Future[bytes]] = {}
        self._question_numbers = count()

    def serve(self) -> None:
        """Until the run hangs up."""
        asyncio.set_event_loop(self.loop)
        self.loop.add_reader(self._connection.fileno(), self._receive)
        self._beat()
        self.scorer.run_loop()

    def send(self, kind: Kind, number: int = 0, payload: Any = None) -> None:
        with self._sending, suppress(OSError):  # The run is gone, and the keeper is about to end this process.
            self._connection.send((kind, number, payload))

    def keep(self, handle: int, loaded: Any) -> None:
        self._objects[handle] = loaded

    def loaded(self, handle: int) -> Any:
        if handle not in self._objects:
            raise Outage("the environment's code failed to load again, after its process had ended")
        return self._objects[handle]

    async def ask(self, call: int, question: Any) -> Any:
        number = next(self._question_numbers)
        reply = self._questions[number] = self.loop.create_future()
        try:
            self.send("ask", call, (number, pickle.dumps(question)))
            return unpacked(await reply)
        finally:
            del self._questions[number]

    def _beat(self) -> None:
        self.loop.call_later(_BEAT_S, self._beat)
        self.send("beat")

    def _receive(self) -> None:
        try:
            kind, number, payload = self._connection.recv()
        except (EOFError, OSError):
            self.loop.remove_reader(self._connection.fileno())
            self.scorer.stop_loop()
            return
        if kind == "call":
            self._tasks[number] = self.loop.create_task(self._answer(number, payload))
        elif kind == "cancel" and number in self._tasks:
            self.loop.call_soon(self._tasks[number].cancel)  # Once it has begun, or it would never answer.
        elif kind == "forget":
            self.episodes.pop(number, None)
        elif kind == "reply" and number in self._questions and not self._questions[number].done():
            self._questions[number].set_result(payload)

    async def _answer(self, number: int, payload: bytes) -> None:
        request = Request(self, number)
        current_request.set(request)
        try:
            operation, arguments = pickle.loads(payload)
            async with request.limit(None, ""):
                data = pickle.dumps((await operation(request, *arguments), None))
        except BaseException as error:
            data = pickle.dumps((None, Portable(error)))
        del self._tasks[number]
        self.send("done", number, data)


class Request(Clock):
    """One call of the run's. As a clock, it pauses the run's deadlines while the call waits for a thread."""

    def __init__(self, worker: Worker, number: int) -> None:
        super().__init__()
        self.worker = worker
        self._number = number

    def announce(self) -> None:
        """From any thread, just before the user's code runs."""
        self.worker.send("running", self._number)

    def ask(self, *question: Any) -> Awaitable[Any]:
        return self.worker.ask(self._number, question)

    @contextmanager
    def holding(self, deadline: asyncio.Timeout) -> Iterator[None]:
        self.worker.send("waiting", self._number)
        try:
            yield
        finally:
            self.announce()


async def load(request: Request, handle: int, key: str, reference: str, build: Callable[..., Any], *more: Any) -> Any:
    """`build` gives an object, which stays here under `handle`, and what the run has to know of it."""
    with blaming(key, reference):
        loaded, description = build(request.worker, *more)
    request.worker.keep(handle, loaded)
    return description


async def ping(request: Request) -> None:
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
    worker = Worker(Connection(os.dup(1)))
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(all_threads=False)
    guard_library_logs()
    logger = logging.getLogger("ramet")
    logger.addHandler(_Logged(worker))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    for name in ("stdout", "stderr"):
        stream = io.BufferedWriter(_Printed(worker, name))
        setattr(sys, name, io.TextIOWrapper(stream, "utf-8", "backslashreplace", line_buffering=True))
    worker.serve()
