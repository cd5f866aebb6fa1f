"""The run folder's records: config, metrics, ledger and rollouts."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from ramet.errors import ConfigError
from ramet.records import FORMAT_VERSION, Metrics, Outcome, Task
from ramet.redaction import masked_json
from ramet.runs.saved_rollouts import identity, read_lines
from ramet.runs.setups import SETUPS, Setup, read_setups, write_setups
from ramet.runtime.encoding import dumps, loads
from ramet.runtime.files import fsync, replace_file, writing

logger = logging.getLogger(__name__)

REFERENCES = "references.jsonl"

_TOKENIZER = "tokenizer.json"
_LOGS = ("metrics.jsonl", "ledger.jsonl")
_SINKS = ("tensorboard", "wandb")
_CONTENTS = ("config.yaml", SETUPS, *_LOGS, "rollouts", "comparison.json", REFERENCES, _TOKENIZER, *_SINKS)


class RunFolder:
    """Holds the folder's lock from `__enter__` to `__exit__`, so that two runs cannot write to it at once."""

    def __init__(self, path: Path, rollouts_limit: int | None = None) -> None:
        """Beyond `rollouts_limit` bytes, the oldest rollouts are deleted."""
        self.path = path
        self.gauges: Callable[[], Metrics] = dict
        """Adds to each line of the metrics what belongs to no rollout."""
        self.listeners: list[Callable[[Mapping[str, Any]], None]] = []
        """Each is given every line of the metrics, once it is written."""
        self._rollouts_limit = rollouts_limit
        self._sizes: dict[Path, int] | None = None
        self._unsynced: list[Path] = []
        self._rotating = False
        self._lock = FileLock(path / ".lock", timeout=1)  # The viewer holds it for an instant, to see who else does.

    def __enter__(self) -> Self:
        self.saved_config()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout as error:
            raise ConfigError(f"run_dir: another run is using {self.path}") from error
        except OSError as error:
            raise ConfigError(f"run_dir: cannot write to {self.path}: {error.strerror}") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def saved_config(self) -> dict[str, Any] | None:
        """The values that the run here has last run with, if there is one."""
        setups = self.setups()
        return setups[-1].config if setups else None

    def setups(self) -> list[Setup]:
        """Empty if there is no run here. Refuses a folder whose files are not a run's."""
        found = [name for name in _CONTENTS if (self.path / name).exists()]
        if not found:
            return []
        try:
            config = yaml.safe_load((self.path / "config.yaml").read_bytes())
        except (OSError, yaml.YAMLError):
            config = None
        if not isinstance(config, dict) or "format_version" not in config:
            raise ConfigError(f"run_dir: {self.path} is not a run folder, and its {found[0]} would be overwritten")
        check_format(config["format_version"], self.path)
        return read_setups(self.path, config)

    def start(self, config: Mapping[str, Any], setup: Setup) -> None:
        """Begin empty records. Those of an earlier run that left no checkpoint are moved aside."""
        written = [*(self.path / name for name in _LOGS), *self.path.glob("rollouts/*"), self.path / REFERENCES]
        if any(map(_size, written)):
            aside = self._new_aside()
            for name in reversed(_CONTENTS):
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
            logger.info("The folder held an earlier run's records, which are now in %s.", aside)
        self.describe(config, [setup])

    def describe(self, config: Mapping[str, Any], setups: Sequence[Setup]) -> None:
        """`config` is the last of the `setups`, in the form that can be run."""
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        replace_file(self.path / "config.yaml", text.encode())
        write_setups(self.path, setups)

    def rewind(self, step: int, sizes: Mapping[str, int], *, keep: bool = True) -> None:
        """Take the records back to a checkpoint. With `keep`, those of later steps are put aside."""
        later = [path for path in self.path.glob("rollouts/*_*.jsonl") if step_of(path) > step]
        longer = [name for name in _LOGS if _size(self.path / name) > sizes[name]]
        if keep and (later or "metrics.jsonl" in longer):
            self._keep_aside(later, step)
        for name in longer:
            os.truncate(self.path / name, sizes[name])
        for path in (*later, *self.path.glob("rollouts/.*.tmp")):
            path.unlink(missing_ok=True)

    def _keep_aside(self, rollouts: Iterable[Path], step: int) -> None:
        aside = self._new_aside()
        with writing(aside):
            for name in ("config.yaml", SETUPS, *_LOGS, _TOKENIZER):
                if (self.path / name).exists():
                    shutil.copy2(self.path / name, aside)
            (aside / "rollouts").mkdir()
            for path in rollouts:
                path.rename(aside / "rollouts" / path.name)
        logger.info("The records after step %d, which are about to be made again, are now in %s.", step, aside)

    def _new_aside(self) -> Path:
        numbered = (self.path / "previous" / str(number) for number in count(1))
        aside = next(path for path in numbered if not path.exists())
        aside.mkdir(parents=True)
        return aside

    def sync(self) -> dict[str, int]:
        """Put the records on the disk, and return the sizes to resume the metrics and the ledger at."""
        written, self._unsynced = self._unsynced, []
        with writing(self.path):
            for path in (*written, *(self.path / name for name in _LOGS)):
                if path.exists():
                    fsync(path)
        return {name: (self.path / name).stat().st_size for name in _LOGS}

    def write_tokenizer(self, tokenizer: Any) -> None:
        """So that the rollouts' ids can be read without the model. Only the `tokenizers` library has such a file."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend:
            replace_file(self.path / _TOKENIZER, backend.to_str().encode())

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        if path.exists():
            yield from (line for _, _, line in read_lines(path, torn_end=True))

    def write_metrics(self, split: str, step: int, metrics: Metrics) -> None:
        line = {"split": split, "step": step, **metrics, **self.gauges()}
        _append(self.path / "metrics.jsonl", [line])
        for listener in self.listeners:
            listener(line)

    def write_ledger(self, step: int, endings: Iterable[tuple[Task, Outcome, str | None]]) -> None:
        lines = ({**identity(task), "step": step, "outcome": outcome, "reason": why} for task, outcome, why in endings)
        _append(self.path / "ledger.jsonl", lines)

    def rollouts_path(self, split: str, step: int) -> Path:
        return self.path / "rollouts" / f"{split}_{step:06d}.jsonl"

    def write_rollouts(self, split: str, step: int, lines: Iterable[Mapping[str, Any]]) -> None:
        with self.rollouts(split, step) as write:
            for line in lines:  # Together, they would take more memory than the rollouts do.
                write([line])

    @contextmanager
    def rollouts(
        self, split: str, step: int, *, live: bool = False
    ) -> Iterator[Callable[[Iterable[Mapping[str, Any]]], None]]:
        """A function that adds lines to the step's file, which appears only once it is whole, unless it is `live`."""
        final = self.rollouts_path(split, step)
        path = final if live else final.with_name(f".{final.name}.tmp")
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(b"")
        try:
            yield lambda lines: _append(path, ({"split": split, "step": step, **line} for line in lines))
            path.replace(final)
        finally:
            if not live:
                path.unlink(missing_ok=True)
        self._unsynced.append(final)
        self._rotate(final)

    def _rotate(self, newest: Path) -> None:
        if self._rollouts_limit is None:
            return
        if self._sizes is None:
            self._sizes = {path: path.stat().st_size for path in sorted(newest.parent.glob("*_*.jsonl"), key=step_of)}
        self._sizes[newest] = newest.stat().st_size
        while sum(self._sizes.values()) > self._rollouts_limit:
            oldest = next(iter(self._sizes))
            if step_of(oldest) >= step_of(newest):
                return
            if not self._rotating:
                logger.info("The saved rollouts have reached max_saved_rollouts_gib, so the oldest are being deleted.")
            self._rotating = True
            oldest.unlink(missing_ok=True)
            del self._sizes[oldest]


def step_of(rollouts: Path) -> int:
    number = rollouts.stem.rpartition("_")[2]
    return int(number) if number.isdigit() else -1


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def has_records(folder: Path) -> bool:
    """Whether a run has been there, and not only a copy of its config."""
    return any(any(folder.glob(name)) for name in (*_LOGS, SETUPS, "checkpoints/step_*/state.json", "logs/ramet.log"))


def _append(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    """In one write, and not at all if the disk is full."""
    data = b"".join(masked_json(dumps(line), loads, dumps) + b"\n" for line in lines)
    with writing(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        left = memoryview(data)
        try:
            while left:
                left = left[file.write(left) :]
        except OSError:
            file.truncate(size)
            raise


def check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ConfigError(
            f"{path} has format version {version}, and this release of Ramet reads those up to {FORMAT_VERSION}"
        )
