"""`ramet init`: a small project that works, to be changed into one's own."""

import os
import shlex
from contextlib import ExitStack
from pathlib import Path

from ramet.errors import ConfigError

_TEMPLATES = Path(__file__).with_name("starter_files")
_FILES = {
    "stockroom.py": "the environment: a tool and a reward",
    "config.yaml": "the model, the data and the length of the run",
    "train.jsonl": "the prompts to learn from",
    "validation.jsonl": "the prompts that measure it",
    "test_stockroom.py": "tests of the reward, which need no model",
}
_NEXT = {
    "pytest": "tests the reward; pip install pytest",
    "ramet check config.yaml": "tries a few prompts, and says whether it will learn",
    "ramet train config.yaml": "trains, in a few minutes on a CPU",
    "ramet view runs": "shows the curves and every rollout",
}


def init(folder: Path) -> None:
    folder = folder.expanduser()
    taken = [folder / name for name in _FILES if os.path.lexists(folder / name)]
    if taken:
        raise ConfigError(*(f"{path} exists already; name another folder" for path in taken))
    try:
        _write(folder)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from error
    print(f"Wrote to {folder.resolve()}:")
    print("\n".join(f"  {name:<26}{purpose}" for name, purpose in _FILES.items()))
    print("\nNext:")
    if folder.resolve() != Path.cwd():
        print(f"  cd {shlex.quote(str(folder))}")
    print("\n".join(f"  {command:<26}# {purpose}" for command, purpose in _NEXT.items()))


def _write(folder: Path) -> None:
    """All of the files, or none."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for name in _FILES:
            with (folder / name).open("xb") as file:
                undo.callback((folder / name).unlink)
                file.write((_TEMPLATES / name).read_bytes())
        undo.pop_all()
