"""The other end of `WorkerPool`: reads calls from standard input until that closes. Run as a script."""

import asyncio
import importlib
import inspect
import os
import pickle
import runpy
import signal
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def main(reference: str, timeout_s: float) -> None:
    # The pipes move out of the way of whatever the function reads and prints.
    requests, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:] = os.environ["RAMET_WORKER_PATH"].split(os.pathsep)
    importlib.import_module("ramet.runtime.terminal").guard_library_logs()  # Only now on the path.
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        sys.path.append(str(Path(source).parent))
    function = (runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source)))[name]

    while requests.peek(1):
        arguments, keywords = pickle.load(requests)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout_s)
        data = _outcome(function, arguments, keywords)
        signal.setitimer(signal.ITIMER_REAL, 0)
        results.write(struct.pack("!Q", len(data)) + data)
        results.flush()


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bytes:
    try:
        result = function(*arguments, **keywords)
        return pickle.dumps((asyncio.run(result) if inspect.iscoroutine(result) else result, None))
    except (Exception, SystemExit) as error:
        errors = importlib.import_module("ramet.errors")
        return pickle.dumps((None, (errors.is_outage(error), errors.describe(error), errors.own_traceback(error))))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
