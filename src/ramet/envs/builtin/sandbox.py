"""Runs a Python program in bubblewrap: no network, no home folder, nothing writable, only the standard library."""

import asyncio
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ramet.envs.bubblewrap import NoSandbox, bare_python, bubblewrap, spare_user
from ramet.envs.builtin.settings import CodeSettings
from ramet.errors import ConfigError, NotScored
from ramet.runtime.coroutines import within

SCRATCH = "/scratch"

_MAX_OUTPUT_BYTES = 32 << 20
_OUT_OF_TIME = {signal.SIGXCPU, signal.SIGKILL}


@dataclass(frozen=True, slots=True)
class Execution:
    output: str
    failed: bool
    timed_out: bool = False


class Sandbox:
    """Raises `ConfigError` if bubblewrap is wanted and does not work here."""

    def __init__(self, settings: CodeSettings) -> None:
        self._settings = settings
        self._isolated = settings.sandbox == "bubblewrap"
        if self._isolated:
            require_bubblewrap()
        self._command = python_command("sandboxed.py", isolated=self._isolated)

    async def run(self, code: str, given: str, function: str | None) -> Execution:
        """`given` is standard input, or for a function its arguments, as one JSON value on each line."""
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env={}, cwd="/", start_new_session=True
        )
        assert process.stdin is not None and process.stdout is not None
        output = bytearray()
        late = False
        try:
            async with asyncio.timeout(3 * self._settings.unit_test_timeout_secs):
                process.stdin.write(self._job(code, function) + given.encode(errors="replace"))
                process.stdin.close()
                while len(output) <= _MAX_OUTPUT_BYTES and (chunk := await process.stdout.read(1 << 16)):
                    output += chunk
                if len(output) > _MAX_OUTPUT_BYTES:
                    return Execution("", failed=True)
                await process.wait()
        except TimeoutError:
            late = True
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                await within(5, asyncio.gather(process.stdout.read(), process.wait()))
        if not output:
            raise NotScored(f"the sandbox did not start (exit code {process.returncode})")
        status = process.returncode or 0
        late = late or -status in _OUT_OF_TIME or status - 128 in _OUT_OF_TIME
        return Execution(output[1:].decode(errors="replace"), failed=late or status != 0, timed_out=late)

    def _job(self, code: str, function: str | None) -> bytes:
        settings = self._settings
        limits = {
            "RLIMIT_AS": settings.memory_mib << 20,
            "RLIMIT_CPU": settings.unit_test_timeout_secs,
            "RLIMIT_CORE": 0,
        }
        if self._isolated:
            limits["RLIMIT_NPROC"] = settings.max_processes
        user = spare_user() if self._isolated else None
        return _framed({"code": code, "function": function, "limits": limits, "user": user})


def require_bubblewrap() -> None:
    command = python_command("sandboxed.py", isolated=True)
    job = _framed({"code": "", "function": None, "limits": {}, "user": spare_user()})
    trial = subprocess.run(command, input=job, capture_output=True, timeout=60, env={})
    if trial.returncode:
        raise _no_sandbox(f"it fails here ({trial.stderr.decode(errors='replace').strip()[-300:]})")


def python_command(script: str, *, isolated: bool, packages: Sequence[Path] = ()) -> list[str]:
    """Runs a file of this package. The sandbox also shows the folders `packages`, with `SCRATCH` for caches."""
    python = [*bare_python(), "-c", Path(__file__).with_name(script).read_text(encoding="utf-8")]
    if not isolated:
        return python
    try:
        return [*bubblewrap(packages, ["--tmpfs", SCRATCH] if packages else []), *python]
    except NoSandbox as error:
        raise _no_sandbox(str(error)) from error


def _framed(job: dict[str, object]) -> bytes:
    header = json.dumps(job).encode()
    return b"%12d%b" % (len(header), header)


def _no_sandbox(reason: str) -> ConfigError:
    return ConfigError(
        f"runs the model's code, which needs bubblewrap, but {reason}. Install it, or set `sandbox: none` to let that "
        "code run with your files and your network"
    )
