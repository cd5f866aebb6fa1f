"""Checkpoint folders.

A folder called `step_N` is always whole: it gets that name only once all of it is on the disk, and loses it before
any of it is deleted. Old checkpoints are removed only after the new one has its name. Checksums show later damage.
"""

import asyncio
import json
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ramet.errors import ConfigError, RunError, describe
from ramet.learner.base import Learner
from ramet.records import FORMAT_VERSION, Metrics, is_loss, main_metric
from ramet.runs.checksums import checksums, differences
from ramet.runs.folder import check_format
from ramet.runs.settings import CheckpointSettings
from ramet.runtime.files import fsync, replace_file

logger = logging.getLogger(__name__)

_STATE = "state.json"
_ADAPTER_CONFIG = "model/adapter_config.json"
"""It says where the base model is, and so may change."""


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

    def is_graded_as(self, other: "Checkpoint") -> bool:
        ours, theirs = self.state["fingerprints"], other.state["fingerprints"]
        return all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())

    def damage(self, *, optimizer: bool) -> str | None:
        """What is wrong with its files. The optimiser's may all have been deleted, to save room."""
        if "checksums" not in self.state:
            return next(_evident_damage(self), None)
        with_optimizer = optimizer and any(self.path.glob("optimizer*"))
        expected = {
            name: checksum
            for name, checksum in self.state["checksums"].items()
            if name != _ADAPTER_CONFIG and (with_optimizer or not name.startswith("optimizer"))
        }
        return next(differences(self.path, expected), None)


class Checkpoints:
    def __init__(self, run_dir: Path, settings: CheckpointSettings) -> None:
        self.settings = settings
        self._path = run_dir / "checkpoints"

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        return list(map(_read, self._folders()))

    def latest_whole(self, *, set_aside: bool) -> Checkpoint | None:
        """The newest intact checkpoint. With `set_aside`, newer damaged ones are renamed, but not deleted."""
        damaged: dict[Path, str] = {}
        for path in reversed(self._folders()):
            try:
                checkpoint = _read(path)
                problem = checkpoint.damage(optimizer=True)
            except _Unreadable:
                problem = f"it has no readable {_STATE}"
            if problem is None:
                for other, reason in damaged.items():
                    moved = f" It is now called {_set_aside(other).name}." if set_aside else ""
                    message = "%s is damaged: %s. Step %d takes its place.%s"
                    logger.warning(message, other, reason, checkpoint.step, moved)
                return checkpoint
            damaged[path] = problem
        if damaged:
            problems = "; ".join(f"{path} is damaged: {reason}" for path, reason in damaged.items())
            raise ConfigError(f"run_dir: no checkpoint is whole; restore one, or use another run_dir. {problems}")
        return None

    def point_adapters_at(self, base: str) -> None:
        """For when their base model has moved."""
        for path in self._path.glob(f"step_*/{_ADAPTER_CONFIG}"):
            with suppress(ValueError, LookupError):  # It is damaged, and will be refused if it is ever opened.
                config = json.loads(path.read_bytes())
                if config["base_model_name_or_path"] != base:
                    replace_file(path, _encoded(config | {"base_model_name_or_path": base}))

    def _folders(self) -> list[Path]:
        paths = [path for path in self._path.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step_")))

    def latest(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def ranked(self) -> list[Checkpoint]:
        """Best first. Those that were validated on other rows or by other code than the last come after the others."""
        ranked = sorted(self.all(), key=self._merit, reverse=True)
        return [each for comparable in self._comparable_sets(ranked) for each in comparable]

    def _merit(self, checkpoint: Checkpoint) -> tuple[bool, bool, float, int]:
        name, value = self.metric_name(checkpoint), self.metric(checkpoint)
        sign = 1 if self.settings.higher_is_better and not is_loss(name) else -1
        return value is not None, name == self.settings.metric_name, sign * (value or 0), checkpoint.step

    def _comparable_sets(self, checkpoints: list[Checkpoint]) -> Iterator[list[Checkpoint]]:
        """Those whose metrics can be compared, from the newest on, and last those without the metric."""
        left = [each for each in checkpoints if self.metric(each) is not None]
        while left:
            newest = max(left, key=lambda each: each.step)
            yield [each for each in left if each.is_graded_as(newest)]
            left = [each for each in left if not each.is_graded_as(newest)]
        yield [each for each in checkpoints if self.metric(each) is None]

    def _surplus(self) -> list[Checkpoint]:
        """Each comparable set keeps its best, so editing a reward function never deletes a best checkpoint."""
        ranked = self.ranked()
        kept = ranked[: self.settings.keep_top_k] + [each[0] for each in list(self._comparable_sets(ranked))[:-1]]
        return [each for each in ranked if each not in kept]

    def metric_name(self, checkpoint: Checkpoint) -> str:
        """Where there is no reward, a loss stands in for it."""
        split, _, name = (self.settings.metric_name or "").partition(":")
        metrics: Metrics = checkpoint.state["metrics"].get(split) or {}
        return f"{split}:{main_metric(metrics) or name}" if name == "reward" else self.settings.metric_name or ""

    def metric(self, checkpoint: Checkpoint) -> float | None:
        split, _, name = self.metric_name(checkpoint).partition(":")
        metrics: Metrics = checkpoint.state["metrics"].get(split) or {}
        return metrics.get(name)

    async def save(self, step: int, state: Mapping[str, Any], learner: Learner) -> None:
        """If the step has a checkpoint already, its weights are the same and only its state is replaced."""
        state = {"format_version": FORMAT_VERSION, "step": step, **state}
        final, draft = self._path / f"step_{step}", self._path / f"tmp_step_{step}"
        for leftover in self._path.glob("tmp_step_*"):
            shutil.rmtree(leftover)
        try:
            if final.exists():
                before = _read(final).state
                # Its fingerprints say how its metrics came about.
                keys = ["checksums", "fingerprints"] if before["metrics"] == state["metrics"] else ["checksums"]
                kept = {key: before[key] for key in keys if key in before}
                replace_file(final / _STATE, _encoded(state | kept))
            else:
                draft.mkdir(parents=True)
                await learner.save(draft, optimizer=self.settings.save_optimizer)
                (draft / _STATE).write_bytes(_encoded(state | {"checksums": await asyncio.to_thread(checksums, draft)}))
                for path in (*draft.rglob("*"), draft):
                    await asyncio.to_thread(fsync, path)
                draft.rename(final)
                fsync(self._path)
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            latest = self.latest()
            other = f"{latest.path} is whole, and the run can resume from it" if latest else "There is no other"
            raise RunError(f"cannot write the checkpoint of step {step}: {describe(error)}. {other}") from error
        for checkpoint in self._surplus():
            if checkpoint.step != step:
                shutil.rmtree(checkpoint.path.rename(self._path / f"tmp_{checkpoint.path.name}"))


class _Unreadable(ConfigError):
    pass


def _encoded(state: Mapping[str, Any]) -> bytes:
    return json.dumps(state, indent=1).encode()


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"damaged_{number}_{path.name}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _evident_damage(checkpoint: Checkpoint) -> Iterator[str]:
    """All that can be seen without checksums, which format version 1 has none of."""
    for path in checkpoint.model_dir.glob("*.safetensors"):
        with path.open("rb") as file:
            header = int.from_bytes(file.read(8), "little")
            file.seek(min(8 + header, path.stat().st_size))
            if not header or not any(block.strip(b"\0") for block in iter(partial(file.read, 1 << 20), b"")):
                yield f"model/{path.name} holds nothing but zeros"
    templates = checkpoint.path.parent.glob("step_*/model/chat_template.jinja")
    if any(templates) and not (checkpoint.model_dir / "chat_template.jinja").exists():
        yield "model/chat_template.jinja is missing"


def _read(path: Path) -> Checkpoint:
    try:
        state = json.loads((path / _STATE).read_bytes())
        version = state["format_version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise _Unreadable(f"the checkpoint {path} has no readable {_STATE}; move it away to use the others") from error
    check_format(version, path)
    return Checkpoint(path, state)
