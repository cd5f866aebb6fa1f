"""The run folder's records: config, metrics, ledger and rollouts."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from ramet.encoding import dumps
from ramet.errors import ConfigError
from ramet.loop.saved_rollouts import identity
from ramet.records import FORMAT_VERSION, Metrics, Outcome, Task

logger = logging.getLogger(__name__)

REFERENCES = "references.jsonl"

_LOGS = ("metrics.jsonl", "ledger.jsonl")
_CONTENTS = ("config.yaml", *_LOGS, "rollouts", "comparison.json", REFERENCES)


class RunFolder:
    """Holds the folder's lock from `__enter__` to `__exit__`, so that two runs cannot write to it at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock", timeout=0)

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
        """The config of the run that is here, if any. Refuses a folder whose files are not a run's."""
        if not (found := [name for name in _CONTENTS if (self.path / name).exists()]):
            return None
        try:
            config = yaml.safe_load((self.path / "config.yaml").read_bytes())
        except (OSError, yaml.YAMLError):
            config = None
        if not isinstance(config, dict) or "format_version" not in config:
            raise ConfigError(f"run_dir: {self.path} is not a run folder, and its {found[0]} would be overwritten")
        check_format(config["format_version"], self.path)
        return config

    def start(self, config: Mapping[str, Any]) -> None:
        """Begin empty records. Those of an earlier run that left no checkpoint are moved aside."""
        written = [*(self.path / name for name in _LOGS), *self.path.glob("rollouts/*"), self.path / REFERENCES]
        if any(path.stat().st_size for path in written if path.exists()):
            aside = next(path for n in count(1) if not (path := self.path / "previous" / str(n)).exists())
            aside.mkdir(parents=True)
            for name in reversed(_CONTENTS):
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)
            logger.info("The folder held an earlier run's records, which are now in %s.", aside)
        self._write_config(config)

    def resume(self, config: Mapping[str, Any], step: int, sizes: Mapping[str, int]) -> None:
        """Take the records back to a checkpoint. What came after it is about to be done again."""
        for name in _LOGS:
            if (path := self.path / name).exists() and path.stat().st_size > sizes[name]:
                os.truncate(path, sizes[name])
        for path in self.path.glob("rollouts/*_*.jsonl"):
            if (number := path.stem.rpartition("_")[2]).isdigit() and int(number) > step:
                path.unlink()
        self._write_config(config)

    def sync(self) -> dict[str, int]:
        """Put the metrics and the ledger on the disk, and return the sizes to resume them at."""
        for name in _LOGS:
            fsync(self.path / name)
        return {name: (self.path / name).stat().st_size for name in _LOGS}

    def write_metrics(self, split: str, step: int, metrics: Metrics) -> None:
        self._append("metrics.jsonl", [{"split": split, "step": step, **metrics}])

    def write_ledger(self, step: int, endings: Iterable[tuple[Task, Outcome, str | None]]) -> None:
        lines = ({**identity(task), "step": step, "outcome": outcome, "reason": why} for task, outcome, why in endings)
        self._append("ledger.jsonl", lines)

    def rollouts_path(self, split: str, step: int) -> Path:
        return self.path / "rollouts" / f"{split}_{step:06d}.jsonl"

    @contextmanager
    def rollouts(self, split: str, step: int) -> Iterator[Callable[[Iterable[Mapping[str, Any]]], None]]:
        """A function that writes lines through to the step's file."""
        (self.path / "rollouts").mkdir(exist_ok=True)
        with self.rollouts_path(split, step).open("wb") as file:

            def write(lines: Iterable[Mapping[str, Any]]) -> None:
                file.write(_lines({"split": split, "step": step, **line} for line in lines))
                file.flush()

            yield write

    def _write_config(self, config: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        replace_file(self.path / "config.yaml", text.encode())

    def _append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("ab") as file:
            file.write(_lines(lines))


def check_format(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise ConfigError(f"{path} has format version {version}, and this release of Ramet reads {FORMAT_VERSION}")


def replace_file(path: Path, content: bytes) -> None:
    """The file holds either what it held, or all of the content."""
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_bytes(content)
    fsync(draft)
    draft.replace(path)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lines(values: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(dumps(value) + b"\n" for value in values)
