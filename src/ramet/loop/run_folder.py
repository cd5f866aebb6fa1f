"""The run folder's records: config, metrics, ledger and rollouts."""

import json
import logging
import math
import os
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from ramet.errors import ConfigError
from ramet.records import FORMAT_VERSION, Metrics, Outcome, PromptGroupRecord, Task

logger = logging.getLogger(__name__)

_LOGS = ("metrics.jsonl", "ledger.jsonl")
_CONTENTS = ("config.yaml", *_LOGS, "rollouts")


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
        if any((self.path / name).stat().st_size for name in _LOGS if (self.path / name).exists()):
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
        lines = ({**_identity(task), "step": step, "outcome": outcome, "reason": why} for task, outcome, why in endings)
        self._append("ledger.jsonl", lines)

    def write_rollouts(self, split: str, step: int, lines: Iterable[Mapping[str, Any]]) -> None:
        (self.path / "rollouts").mkdir(exist_ok=True)
        with (self.path / "rollouts" / f"{split}_{step:06d}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(_line({"split": split, "step": step, **line}) for line in lines)

    def _write_config(self, config: Mapping[str, Any]) -> None:
        draft = self.path / "config.yaml.tmp"
        draft.write_text(yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True), encoding="utf-8")
        fsync(draft)
        draft.replace(self.path / "config.yaml")

    def _append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write("".join(map(_line, lines)))


def check_format(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise ConfigError(f"{path} has format version {version}, and this release of Ramet reads {FORMAT_VERSION}")


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _identity(task: Task) -> dict[str, Any]:
    return {name: getattr(task, name) for name in ("group_id", "env", "source", "row_index", "epoch")}


def rollout_line(record: PromptGroupRecord, index: int, **extras: Any) -> dict[str, Any]:
    completion = record.completions[index]
    return {
        **_identity(record.task),
        "index": index,
        "answer": completion.answer,
        "reward": completion.reward,
        "raw_reward": completion.reward,
        **extras,
        "components": completion.score.components,
        "metrics": completion.score.metrics,
        "truncated": completion.truncated,
        "error": completion.error,
        "row": record.task.row,
        "messages": completion.messages,
        "turns": [{name: getattr(turn, name) for name in turn.__match_args__} for turn in completion.turns],
    }


def _line(value: Mapping[str, Any]) -> str:
    try:
        return json.dumps(value, allow_nan=False, default=str) + "\n"
    except (ValueError, TypeError):
        return json.dumps(_as_json(value), default=str) + "\n"


def _as_json(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, and only strings as keys."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
