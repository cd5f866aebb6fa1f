"""What every command sets up first: checked inputs, a display, and for a run its locked folder and log."""

import asyncio
import logging
import os
import shlex
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from rich.console import Console

from ramet.config.load import ConfigSource, name_of
from ramet.config.schema import Mode
from ramet.errors import RametError, RunError, describe
from ramet.learner.sharded.torchrun import Torchrun
from ramet.report.display import Display
from ramet.runs.folder import RunFolder
from ramet.runtime.files import naming_a_full_disk
from ramet.runtime.terminal import without_secrets
from ramet.session.inputs import Inputs
from ramet.session.setup import open_inputs

logger = logging.getLogger("ramet")


@dataclass(frozen=True, slots=True)
class Run:
    """`stack` closes whatever is opened for it."""

    inputs: Inputs
    folder: RunFolder
    display: Display
    stack: AsyncExitStack
    started: float
    """By `time.monotonic`."""
    torchrun: Torchrun | None = None
    command: str = ""
    """The one that goes on in this folder."""


def switch_off_telemetry() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")


@asynccontextmanager
async def opened(
    source: ConfigSource, overrides: Iterable[str], mode: Mode, *, quiet: bool
) -> AsyncIterator[tuple[Inputs, Display, AsyncExitStack]]:
    switch_off_telemetry()
    display = Display(Console(quiet=quiet, highlight=False))
    async with AsyncExitStack() as stack:
        stack.enter_context(naming_a_full_disk())
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        stack.enter_context(display.showing(panel=mode in ("train", "eval")))
        yield (
            await open_inputs(source, [overrides] if isinstance(overrides, str) else overrides, mode, stack),
            display,
            stack,
        )


@asynccontextmanager
async def running(
    source: ConfigSource,
    overrides: Iterable[str],
    mode: Mode,
    *,
    quiet: bool,
    after: Run | None = None,
    torchrun: Torchrun | None = None,
) -> AsyncIterator[Run]:
    """A run that comes `after` another has its folder, and what is left of its time."""
    started = after.started if after else time.monotonic()
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    async with opened(source, overrides, mode, quiet=quiet) as (inputs, display, stack):
        path = after.folder.path if after else inputs.config.run_dir or _new_run_dir(name_of(source))
        folder = open_folder(path, inputs, stack)
        logger.info("Run folder: %s", folder.path)
        run = Run(inputs, folder, display, stack, started, torchrun, _command(mode, source, overrides, folder))
        try:
            yield run
        except asyncio.CancelledError:
            logger.info("To go on from what was saved: %s", run.command)
            raise


def _command(mode: Mode, source: ConfigSource, overrides: Iterable[str], folder: RunFolder) -> str:
    if isinstance(source, Mapping):
        return shlex.join(["ramet", mode, str(folder.path / "config.yaml")])
    kept = [override for override in overrides if not override.startswith("run_dir=")]
    return shlex.join(["ramet", mode, str(source), *kept, f"run_dir={folder.path}"])


def open_folder(path: Path, inputs: Inputs, stack: AsyncExitStack) -> RunFolder:
    """Lock the folder, and make it the config's `run_dir` and the place of the log."""
    limit = inputs.config.max_saved_rollouts_gib
    folder = stack.enter_context(RunFolder(path, int(limit * 2**30) if limit else None))
    stack.enter_context(_logging_to(folder.path / "logs" / "ramet.log"))
    folder.gauges = inputs.cluster.take_metrics if inputs.cluster else dict
    inputs.config = inputs.config.model_copy(update={"run_dir": folder.path})
    return folder


def _new_run_dir(name: str) -> Path:
    stem = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}").resolve()
    return next(path for n in count(1) if not (path := Path(f"{stem}-{n}") if n > 1 else stem).exists())


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the run, and not with a traceback for each line of the log."""


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Keep the log in a file. An unforeseen error leaves its traceback there, and goes on as a `RunError`."""
    path.parent.mkdir(exist_ok=True)
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(without_secrets)
    logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        logger.exception("The run ended with an error.")
        if isinstance(error, RametError):
            raise
        raise RunError(f"{describe(error)} (the traceback is in {path})") from error
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
