"""The sandbox that graders and workspaces share: no network, no home folder, and only named paths, read-only."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

# Not all of /usr, since containers often keep a project in /usr/src.
_SYSTEM = [
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "lib64", "include", "share")),
    *("/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"),
]
_INSTALLATION = ("bin", "lib", "lib64", "pyvenv.cfg")
_SPARE_USERS = range(10_000, 60_000)
_next_user = count(secrets.randbelow(len(_SPARE_USERS)))


class NoSandbox(Exception):
    """This machine cannot run the sandbox. The message says why."""


def bubblewrap(readable: Iterable[Path], options: Sequence[str] = ()) -> list[str]:
    """The start of a command. Raises `NoSandbox`."""
    program = shutil.which("bwrap")
    if program is None:
        raise NoSandbox("there is no `bwrap` on the PATH")
    command = [program, "--die-with-parent", "--new-session"]
    command += [f"--unshare-{kind}" for kind in ("net", "pid", "ipc", "uts", "cgroup-try")]
    if os.geteuid() == 0:
        command += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--unshare-user"]
    for path in _outermost([*always_readable(), *readable]):
        command += [part for parent in reversed(path.parents[:-1]) for part in ("--dir", str(parent))]
        command += ["--ro-bind-try", str(path), str(path)]
    return [*command, "--proc", "/proc", "--dev", "/dev", *options, "--remount-ro", "/dev", "--remount-ro", "/", "--"]


def always_readable() -> list[Path]:
    """The system's programs and libraries, and the interpreter behind Ramet's venv."""
    return [*map(Path, _SYSTEM), *installation(Path(sys.base_prefix).resolve())]


def installation(prefix: Path) -> list[Path]:
    """What an interpreter or a venv needs of its folder, which may hold a project too."""
    return [prefix / name for name in _INSTALLATION]


def bare_python() -> list[str]:
    """The start of a command that has only the standard library."""
    return [str(Path(sys.executable).resolve()), "-I", "-S", "-X", "utf8"]


def spare_user() -> int | None:
    """The limit on processes counts by user and spares root, so each of root's sandboxes gets a user of its own."""
    return _SPARE_USERS[next(_next_user) % len(_SPARE_USERS)] if os.geteuid() == 0 else None


def _outermost(paths: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths)):
        if not kept or not path.is_relative_to(kept[-1]):
            kept.append(path)
    return kept
