"""Writes files whole or not at all, and never over another unless asked to."""

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ramet.errors import ConfigError, RunError, causes

_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def check_output(path: Path, name: str, inputs: Iterable[Path] = (), *, unless: str | None) -> None:
    """Refuse now what would fail, or destroy a file, at the end. `unless` is the option that allows replacing one."""
    if path.is_dir() or path.resolve() in {each.resolve() for each in inputs}:
        raise ConfigError(f"{name}: {path} is a folder or one of the inputs")
    if unless and path.is_file():
        raise ConfigError(f"{name}: {path} exists already. Name another file, or replace it with {unless}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ConfigError(f"{name}: cannot write to {path}: {error.strerror}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file holds what it held until the block has ended without an error, and then all that was written."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ConfigError(f"{path} is no ordinary file")
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with writing(path):
            with draft.open("wb") as file:
                yield file
            fsync(draft)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write to {path}: {error.strerror or error}") from error


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """Report a full disk as such, whatever error a library has wrapped it in."""
    try:
        yield
    except (ConfigError, RunError):
        raise
    except Exception as error:
        for cause in causes(error):
            if any(os.strerror(number) in str(cause) for number in _FULL):
                folder = getattr(cause, "filename", None) or f"the output's folder, or {tempfile.gettempdir()}"
                raise RunError(f"the disk is full, at {folder}: {cause}") from error
        raise


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
