import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator

from ramet.settings import Anchored, Conflicts, Settings, as_path, near_config, unanchored

ToolName: TypeAlias = Literal["python", "shell"]

_FILE_NAME = re.compile(r"(?<![\w./-])[\w.][\w./-]*\.\w+")


def _shown(value: object) -> Path:
    path = as_path(value)
    if not path.exists():
        raise ValueError(f"there is no file or folder {path}")
    if isinstance(value, Anchored) and value.folder.resolve().is_relative_to(path):
        raise ValueError("holds the config, which the sandbox must not see; name a folder or the files beside it")
    return path


def _folder(value: object) -> Path:
    if not as_path(value).is_dir():
        raise ValueError(f"there is no folder {as_path(value)}")
    return _shown(value)


Folder: TypeAlias = Annotated[Path, BeforeValidator(_folder)]


class WorkspaceSettings(Settings):
    files: Folder | None = None
    """A folder whose contents each episode finds in `/workspace`, beside its row's `workspace_files`."""
    check_files: Folder | None = None
    """A folder whose contents only the check sees, in `/check`, beside its row's `check_files`."""
    check: Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1)] | None = None
    """[The command that gives the reward](workspace.md#the-check): a shell line, or a list of words."""
    reward_from: Literal["status", "output"] = "status"
    """`status` gives 1 if the check exits with 0, and else 0. `output` takes the number on its last line."""
    check_timeout_s: PositiveFloat = 60.0
    """As `timeout_s`, for the check."""
    tools: list[ToolName] = Field(default=["python", "shell"], min_length=1)
    """The tools that the model is offered."""
    python: Annotated[str, BeforeValidator(near_config)] | None = None
    """The interpreter of the tools and the check, whose packages they can import. Null means Ramet's own."""
    readable: list[Annotated[Path, BeforeValidator(_shown)]] = Field(default_factory=list)
    """More files and folders that programs can read, each under its own path, such as an agent's modules."""
    timeout_s: PositiveFloat = 10.0
    """The CPU time limit of each process of a tool call. The call's wall-clock limit is three times as long."""
    memory_mib: Annotated[int, Field(ge=64)] = 2048
    """The limit on the address space of each process."""
    max_processes: PositiveInt = 32
    """The maximum number of processes and threads in one workspace."""
    disk_mib: PositiveInt = 64
    """The total size of the files in `/workspace`, `/tmp` and `/dev/shm`. They are held in memory."""
    max_files: PositiveInt = 10_000
    """The total number of files, folders and links in them."""
    max_output_chars: Annotated[int, Field(ge=100)] = 4000
    """How much of a call's output the model is shown. A longer one loses its middle."""
    num_processes: PositiveInt | None = None
    """The number of tool calls and checks that run at once, which share out the CPUs. Null means one for each CPU."""

    @property
    def script_from_row(self) -> str | None:
        """The script that the check's interpreter runs, if only a row can bring it."""
        match self.check:
            case [program, script, *_] if program != "untrusted" and re.fullmatch(r"[\w.][\w./-]*\.(py|sh)", script):
                return None if _is_in(self.check_files, script) else script.removeprefix("./")
        return None

    @field_validator("check", mode="before")
    @classmethod
    def _located(cls, check: Any, info: ValidationInfo) -> Any:
        """A check that lacks one of its files would give every answer 0."""
        hidden = info.data.get("check_files")
        if isinstance(check, list):
            return [_check_word(word, hidden) for word in check]
        if isinstance(check, Anchored):
            for name in _FILE_NAME.findall(check):
                if _is_in(check.folder, name) and not _is_in(hidden, name):
                    raise ValueError(f"cannot see {name}; write the command as a list, or put that file in check_files")
        return unanchored(check)

    def conflicts(self) -> Conflicts:
        if not self.check:
            yield from self.without_effect("without check", "check_files", "reward_from", "check_timeout_s")
        shown = [path for path in (self.files, *self.readable) if path]
        if self.check_files and any(self.check_files.is_relative_to(path) for path in shown):
            yield "check_files", "lies within files or readable, where the model could read it"


def _check_word(word: object, hidden: Path | None) -> object:
    """A word that names a file beside the config becomes its path, unless `check_files` has one of that name."""
    if not isinstance(word, str):
        return near_config(word)
    if word == "." or word.startswith("/") or _is_in(hidden, word):
        return str(word)
    located = str(near_config(word))
    if located != word and Path(located).is_dir():
        raise ValueError(f"cannot see the folder {word}; give it as check_files")
    return located


def _is_in(folder: Path | None, name: str) -> bool:
    return folder is not None and os.access(folder / name, os.F_OK)
