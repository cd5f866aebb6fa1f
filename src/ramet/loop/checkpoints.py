"""Checkpoint folders.

A folder called `step_N` is always whole: it gets that name only once all of it is on the disk, and loses it before
any of it is deleted. Old checkpoints are removed only after the new one has its name.
"""

import json
import re
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.errors import ConfigError
from ramet.loop.run_folder import check_format, fsync
from ramet.loop.settings import CheckpointSettings
from ramet.records import FORMAT_VERSION, Metrics

_STATE = "state.json"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["step"])

    @property
    def model_dir(self) -> Path:
        return self.path / "model"


class Checkpoints:
    def __init__(self, run_dir: Path, settings: CheckpointSettings) -> None:
        self.settings = settings
        self._path = run_dir / "checkpoints"

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        paths = [path for path in self._path.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(map(_read, paths), key=lambda checkpoint: checkpoint.step)

    def latest(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def ranked(self) -> list[Checkpoint]:
        """Best first."""

        def rank(checkpoint: Checkpoint) -> tuple[bool, float, int]:
            value = self.metric(checkpoint)
            return value is not None, (value or 0) * (1 if self.settings.higher_is_better else -1), checkpoint.step

        return sorted(self.all(), key=rank, reverse=True)

    def metric(self, checkpoint: Checkpoint) -> float | None:
        split, _, name = (self.settings.metric_name or "").partition(":")
        metrics: Metrics = checkpoint.state["metrics"].get(split) or {}
        return metrics.get(name)

    @asynccontextmanager
    async def writing(self, step: int, state: Mapping[str, Any]) -> AsyncIterator[Path]:
        """A folder to fill, which becomes the checkpoint of `step` if the block succeeds."""
        for leftover in self._path.glob("tmp_step_*"):
            shutil.rmtree(leftover)
        draft = self._path / f"tmp_step_{step}"
        draft.mkdir(parents=True)
        try:
            yield draft
            (draft / _STATE).write_text(json.dumps({"format_version": FORMAT_VERSION, "step": step, **state}, indent=1))
            for path in (*draft.rglob("*"), draft):
                fsync(path)
        except Exception:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        draft.rename(self._path / f"step_{step}")
        fsync(self._path)
        for checkpoint in self.ranked()[self.settings.keep_top_k :] if self.settings.keep_top_k else ():
            if checkpoint.step != step:
                shutil.rmtree(checkpoint.path.rename(self._path / f"tmp_{checkpoint.path.name}"))


def _read(path: Path) -> Checkpoint:
    try:
        state = json.loads((path / _STATE).read_bytes())
        version = state["format_version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"the checkpoint {path} has no readable {_STATE}; move it away to use the others") from error
    check_format(version, path)
    return Checkpoint(path, state)
