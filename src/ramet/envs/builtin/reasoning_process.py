"""A sandboxed process that runs `reasoning_grader`. Every wait for it has a deadline, at which it is killed."""

import json
import os
import pickle
import selectors
import signal
import site
import subprocess
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ramet.envs.bubblewrap import spare_user
from ramet.envs.builtin.sandbox import SCRATCH, python_command
from ramet.errors import BadInput, Outage

_LOADING_TIMEOUT_S = 120
_MIN_GOLD_TIMEOUT_S = 30


class ScorerProcess:
    """Blocks, and serves one caller at a time. It starts when it is needed, and again after it was killed."""

    def __init__(self, isolated: bool, timeout_s: float) -> None:
        self._isolated = isolated
        self._timeout_s = timeout_s
        self._process: subprocess.Popen[bytes] | None = None

    def check(self, entry: dict[str, Any]) -> None:
        """Raises `BadInput` unless the entry's own answer earns the full reward."""
        self._ask(entry, None)

    def score(self, entry: dict[str, Any], answer: str) -> float | None:
        """Checks the entry too. None if the answer was not scored in time."""
        self._ask(entry, answer)
        try:
            return float(self._receive(self._timeout_s))
        except (TimeoutError, EOFError):
            return None

    def start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.close()
        folders = _package_folders()
        command = python_command("reasoning_grader.py", isolated=self._isolated, packages=folders)
        variables = {"OPENBLAS_NUM_THREADS": "1"} | ({"HOME": SCRATCH} if self._isolated else {})
        pipe = subprocess.PIPE
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=pipe, stdout=pipe, stderr=log, env=variables, cwd="/", start_new_session=True
            )
            self._send((list(map(str, folders)), self._isolated, spare_user()))
            try:
                self._receive(_LOADING_TIMEOUT_S)
            except (TimeoutError, EOFError) as error:
                log.seek(0)
                output = log.read().decode(errors="replace").strip()[-300:]
                raise Outage(f"reasoning-gym did not load in its sandbox: {output}") from error

    def kill(self) -> None:
        """Any thread may call this."""
        process = self._process
        if process is not None and process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._process is not None:
            with self._process:  # Closes its pipes, and reaps it.
                self._process = None

    def _ask(self, entry: dict[str, Any], answer: str | None) -> None:
        self.start()
        self._send((entry, answer))
        task = entry["metadata"]["source_dataset"]
        try:
            problem = self._receive(max(self._timeout_s, _MIN_GOLD_TIMEOUT_S))
        except TimeoutError as error:
            raise BadInput(f"the scorer of {task} does not finish on the row's own answer") from error
        except EOFError as error:
            raise Outage(f"the scorer of {task} died on the row's own answer") from error
        if problem:
            raise BadInput(f"reasoning-gym cannot score this row of {task!r}: {problem}")

    def _send(self, request: object) -> None:
        assert self._process is not None and self._process.stdin is not None
        data = pickle.dumps(request)
        with suppress(BrokenPipeError):  # The missing reply reports it.
            while data:
                data = data[self._process.stdin.write(data) :]

    def _receive(self, timeout_s: float) -> Any:
        assert self._process is not None and self._process.stdout is not None
        with selectors.PollSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            ready = selector.select(timeout_s)
        line = self._process.stdout.readline() if ready else b""
        if not line:
            self.close()
            raise EOFError if ready else TimeoutError
        return json.loads(line)


def _package_folders() -> list[Path]:
    """Not all of `sys.path`, which has the user's own folders."""
    specs = (find_spec(name) for name in ("reasoning_gym", "sympy", "numpy"))
    folders = [Path(spec.origin).parents[1] for spec in specs if spec and spec.origin]
    folders += map(Path, site.getsitepackages())
    return list(dict.fromkeys(folder.resolve() for folder in folders))
