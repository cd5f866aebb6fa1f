"""What goes into a workspace from outside: the files of folders and rows, and the programs that it can see."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from ramet.chat.messages import mapping_of
from ramet.envs.bubblewrap import installation
from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.envs.workspace.supervisor import OWN_FILES
from ramet.errors import BadInput, ConfigError
from ramet.records import Row

Files: TypeAlias = Mapping[str, Path | bytes]
"""By its relative name, the content of each file, or the file or folder that is copied there."""

STARTING_FIELD, HIDDEN_FIELD = "workspace_files", "check_files"

_LONGEST_NAME = 255
_MAX_LINKS = 40


def check_row(settings: WorkspaceSettings, row: Row) -> None:
    starting = files_in_row(row, STARTING_FIELD)
    if len(starting) > settings.max_files:
        raise BadInput(f"{STARTING_FIELD} has more files than workspace.max_files")
    hidden = files_in_row(row, HIDDEN_FIELD) if settings.check else {}
    script = settings.script_from_row
    if script and script not in hidden:
        raise BadInput(f"the check runs {script}, which is neither beside the config nor in any {HIDDEN_FIELD}")


def files_in_row(row: Row, field: str) -> Files:
    """Raises `BadInput`. A null counts as no file, since a table gives each row the keys of all the others."""
    texts = {name: text for name, text in mapping_of(row.get(field), field).items() if text is not None}
    for name, text in texts.items():
        if not _is_plain_path(name):
            raise BadInput(f"{field} has the name {name!r:.60}, which is not a plain relative path")
        if not isinstance(text, str):
            raise BadInput(f"{field}[{name!r:.60}] should be the file's text, not {text!r:.60}")
        if any(str(parent) in texts for parent in PurePosixPath(name).parents):
            raise BadInput(f"{field} has {name!r:.60}, whose folder is a file too")
    return {name: text.encode(errors="replace") for name, text in texts.items()}


def write_files(folder: Path, files: Files, owner: int | None) -> None:
    """Only where no program has written yet. Links are copied as their targets, so no name leads out of the folder."""
    for name, source in files.items():
        _copy(source, folder / name)
    if owner is not None:
        for path in folder.rglob("*"):
            os.chown(path, owner, owner)


def find_program(key: str, name: str) -> Path:
    """`key` is the setting that names it. Links are not followed, since a venv's interpreter is one."""
    found = sys.executable if name == "python" else shutil.which(name)
    if found is None:
        raise ConfigError.at(key, f"{name} is not a program that can be run")
    return Path(found).absolute()


def needed_by(program: Path) -> list[Path]:
    """The program itself, and if it is part of a venv or of Python, all that its interpreter needs."""
    steps = list(_links_from(program))
    for step in list(steps):
        if _is_in_python(step):  # It may be a script that the venv's interpreter runs.
            steps += _links_from(step.with_name("python"))
    return [path for step in steps for path in (installation(step.parent.parent) if _is_in_python(step) else [step])]


def normalised(path: str | Path) -> Path:
    """Without `..`, which the sandbox could not follow through a folder that it lacks."""
    return Path(os.path.normpath(path))


def _is_in_python(program: Path) -> bool:
    prefix = program.parent.parent
    return program.parent.name == "bin" and any([*prefix.glob("pyvenv.cfg"), *prefix.glob("lib*/python3*/os.py")])


def _links_from(path: Path) -> Iterator[Path]:
    for _ in range(_MAX_LINKS):
        yield path
        if not path.is_symlink():
            return
        path = normalised(path.parent / path.readlink())


def _copy(source: Path | bytes, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, bytes):
        target.write_bytes(source)
        target.chmod(0o755 if source.startswith(b"#!") else 0o644)
    elif source.is_dir():
        target.mkdir(exist_ok=True)
        for child in source.iterdir():
            _copy(child, target / child.name)
    else:
        shutil.copyfile(source, target)
        target.chmod(0o755 if source.stat().st_mode & stat.S_IXUSR else 0o644)


def _is_plain_path(name: str) -> bool:
    parts = name.split("/")
    if parts[0] == OWN_FILES or not name.isprintable():
        return False
    return all(part not in ("", ".", "..") and len(part.encode()) <= _LONGEST_NAME for part in parts)
