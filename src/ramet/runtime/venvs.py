"""Isolated venvs, built by `uv`.

A venv is named by a hash of what goes into it, so it is reused while that stands and entries with equal needs share
one. It is built under a file lock, and counts as built only once its marker exists.
"""

import asyncio
import hashlib
import os
import re
import shutil
import sys
import tomllib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ramet.errors import ConfigError, RunError
from ramet.runtime.processes.child import Command, Output, run

_BUILD_TIMEOUT_S = 3600
_INCLUDE = re.compile(r"\s*(?:-r|-c|--requirement|--constraint)[\s=]*(\S+)")
_LOCAL = re.compile(r"\s*(-|\.|\S+\s*@\s*\.|[^:\s]*/)")


@dataclass(frozen=True, slots=True)
class Requirements:
    """`python` is a version, a range of versions or an interpreter. Relative requirements start from `folder`."""

    python: str
    requirements: Sequence[str]
    folder: Path | None = None
    overrides: Sequence[str] = ()
    fingerprint: str = ""
    """The content of the files that the requirements refer to."""

    @property
    def digest(self) -> str:
        local = any(map(_LOCAL.match, self.requirements))
        parts = (self.python, *self.requirements, "", *self.overrides, self.fingerprint, str(local and self.folder))
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def needs_of(folder: Path, python: str | None = None, *, editable: bool = True) -> Requirements | None:
    """What a folder's `pyproject.toml` or `requirements.txt` asks for, if it has one.

    A project is itself installed only if it is `editable` and says how it is built. Otherwise its dependencies are.
    """
    project, listed, pinned = (folder / name for name in ("pyproject.toml", "requirements.txt", ".python-version"))
    if project.exists() and listed.exists():
        raise ConfigError(f"{folder} has both a pyproject.toml and a requirements.txt; keep one")
    python = python or next(iter(_lines(pinned)), None)
    overrides = _lines(folder / "overrides.txt")
    if listed.exists():
        return Requirements(python or sys.executable, _lines(listed), folder, overrides, _included(listed, set()))
    if not project.exists():
        return None
    text = project.read_text(encoding="utf-8-sig")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{project}: {error}") from error
    declared = document.get("project", {})
    wanted = ["-e ."] if editable and "build-system" in document else declared.get("dependencies", [])
    overrides += document.get("tool", {}).get("uv", {}).get("override-dependencies", [])
    return Requirements(python or declared.get("requires-python") or sys.executable, wanted, folder, overrides, text)


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ramet" / "venvs"


async def interpreter_for(needs: Requirements, cache: Path, output: Output) -> Path:
    venv = cache / needs.digest
    marker, python = venv / "ramet-built", venv / "bin" / "python"
    try:
        async with asyncio.timeout(_BUILD_TIMEOUT_S), _locked(venv.with_suffix(".lock")):
            if not (marker.exists() and python.exists()):
                await _build(needs, venv, output)
                marker.touch()
    except TimeoutError as error:
        late = f"was not ready within {_BUILD_TIMEOUT_S} s"
        raise RunError(f"the venv of {output.name} {late}. {output.tail()}") from error
    return python


async def _build(needs: Requirements, venv: Path, output: Output) -> None:
    from uv import find_uv_bin

    async def uv(*arguments: str | Path) -> None:
        # This interpreter's folder comes last, so that it can serve a range of versions that it fits.
        variables = {"PATH": os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])}
        if await run(Command([find_uv_bin(), "--quiet", *arguments], variables, needs.folder), output.write):
            raise RunError(f"the venv of {output.name} could not be built. {output.tail()}")

    output.write([f"Building its venv in {venv}."])
    shutil.rmtree(venv, ignore_errors=True)
    await uv("venv", "--no-project", "--python", needs.python, venv)
    options: list[str | Path] = []
    for flag, lines in (("--requirements", needs.requirements), ("--overrides", needs.overrides)):
        if lines:
            path = venv / f"{flag.lstrip('-')}.txt"
            path.write_text("\n".join(_anchored(line, needs.folder) for line in lines), encoding="utf-8")
            options += [flag, path]
    if needs.requirements:
        await uv("pip", "install", "--python", venv / "bin" / "python", *options)


@asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, timeout=0)
    while True:
        try:
            lock.acquire()
            break
        except (Timeout, RuntimeError):  # The second, if another entry of this launcher holds it.
            await asyncio.sleep(0.1)
    try:
        yield
    finally:
        lock.release()


def _lines(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text; save the file as UTF-8") from error
    return [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]


def _included(path: Path, seen: set[Path]) -> str:
    matches = map(_INCLUDE.match, _lines(path))
    paths = {(path.parent / match[1]).resolve() for match in matches if match} - seen
    return "\n".join("\n".join([*_lines(each), _included(each, seen | paths)]) for each in sorted(paths))


def _anchored(line: str, folder: Path | None) -> str:
    """An included file is looked for beside the list, which has moved."""
    match = _INCLUDE.match(line)
    return line[: match.start(1)] + str(folder / match[1]) if match and folder and "://" not in line else line
