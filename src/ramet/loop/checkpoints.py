"""Checkpoint folders.

A folder called `step_N` is always whole: it gets that name only once all of it is on the disk, and loses it before
any of it is deleted. Old checkpoints are removed only after the new one has its name.
"""

import asyncio
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.errors import ConfigError, RunError, describe
from ramet.learner.base import Learner
from ramet.loop.run_folder import check_format, fsync, replace_file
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

    async def save(self, step: int, state: Mapping[str, Any], learner: Learner) -> None:
        """If the step has a checkpoint already, its weights are the same and only its state is replaced."""
        text = json.dumps({"format_version": FORMAT_VERSION, "step": step, **state}, indent=1).encode()
        final, draft = self._path / f"step_{step}", self._path / f"tmp_step_{step}"
        for leftover in self._path.glob("tmp_step_*"):
            shutil.rmtree(leftover)
        try:
            if final.exists():
                replace_file(final / _STATE, text)
            else:
                draft.mkdir(parents=True)
                await learner.save(draft, optimizer=self.settings.save_optimizer)
                (draft / _STATE).write_bytes(text)
                for path in (*draft.rglob("*"), draft):
                    await asyncio.to_thread(fsync, path)
                draft.rename(final)
                fsync(self._path)
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            kept = (
                f"{latest.path} is whole, and the run can resume from it"
                if (latest := self.latest())
                else "There is no other"
            )
            raise RunError(f"cannot write the checkpoint of step {step}: {describe(error)}. {kept}") from error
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
