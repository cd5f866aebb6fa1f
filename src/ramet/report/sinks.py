"""Copies the metrics to TensorBoard and Weights & Biases. `metrics.jsonl` stays the record, so no sink ends a run."""

import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from ramet.errors import ConfigError, describe
from ramet.report.settings import LoggerSettings, WandbSettings

logger = logging.getLogger(__name__)

Sink: TypeAlias = Callable[[int, dict[str, float]], None]


class Sinks(ExitStack):
    """`first_step` is the first that will be written. A resumed run may have written later ones before."""

    def __init__(self, settings: LoggerSettings, folder: Path, config: Mapping[str, Any], first_step: int) -> None:
        super().__init__()
        self._sinks: dict[str, Sink] = {}
        with ExitStack() as stack:
            if settings.tensorboard_enabled:
                self._open("tensorboard", partial(_tensorboard, folder / "tensorboard", first_step, stack))
            if settings.wandb_enabled:
                self._open("wandb", partial(_wandb, settings.wandb, folder, config, stack))
            self.push(stack.pop_all())

    def write(self, line: Mapping[str, Any]) -> None:
        values = {
            f"{line['split']}/{name}": float(value)
            for name, value in line.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for name, sink in list(self._sinks.items()):
            try:
                sink(line["step"], values)
            except Exception as error:
                del self._sinks[name]
                logger.warning("%s failed, and gets no more metrics: %s.", name, describe(error), exc_info=error)

    def _open(self, name: str, start: Callable[[], Sink]) -> None:
        try:
            self._sinks[name] = start()
        except Exception as error:
            raise ConfigError(f"logger.{name}_enabled: it could not be started: {describe(error)}") from error


def _close(close: Callable[[], object]) -> None:
    try:
        close()
    except Exception as error:
        logger.warning("A sink may lack the last metrics: %s.", describe(error))


def _tensorboard(folder: Path, first_step: int, stack: ExitStack) -> Sink:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def write(step: int, values: dict[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        writer.flush()

    writer = EventFileWriter(str(folder))
    stack.callback(_close, writer.close)
    # This makes TensorBoard drop what it has from this step on.
    writer.add_event(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)))
    return write


def _wandb(settings: WandbSettings, folder: Path, config: Mapping[str, Any], stack: ExitStack) -> Sink:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    id_file = folder / "wandb" / "id"
    if not id_file.exists():
        id_file.parent.mkdir(exist_ok=True)
        id_file.write_text(uuid.uuid4().hex)
    run = wandb.init(
        project=settings.project,
        name=settings.name or folder.name,
        entity=settings.entity,
        id=id_file.read_text(),
        resume="allow",
        dir=folder,
        config=dict(config),
        # Its metadata holds the command line, and so any secret that was given there.
        settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True, disable_code=True, silent=True),
    )
    stack.callback(_close, run.finish)
    # Its own steps cannot go back, as ours do when a run resumes.
    run.define_metric("*", step_metric="step")
    logger.info("Weights & Biases: %s", "offline" if run.offline else run.url)
    return lambda step, values: run.log({"step": step, **values})
