"""What every command sets up first: a session, a display, and for a run its locked folder and log."""

import asyncio
import logging
import shlex
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from rich.console import Console

from ramet.config.load import ConfigSource
from ramet.config.saved import as_saved
from ramet.config.schema import Mode
from ramet.errors import RametError, RunError, describe
from ramet.learner.sharded.torchrun import Torchrun
from ramet.report.commentary import Commentary
from ramet.report.display import Display
from ramet.report.sinks import Sinks
from ramet.runs.folder import RunFolder
from ramet.runtime.files import naming_a_full_disk
from ramet.runtime.objects import is_object
from ramet.runtime.telemetry import switch_off_telemetry
from ramet.runtime.terminal import without_secrets
from ramet.session.session import Session
from ramet.session.setup import open_session
from ramet.settings import flattened

logger = logging.getLogger("ramet")


@dataclass(frozen=True, slots=True)
class Run:
    """`stack` closes whatever is opened for it."""

    session: Session
    folder: RunFolder
    display: Display
    stack: AsyncExitStack
    started: float
    """By `time.monotonic`."""
    torchrun: Torchrun | None = None
    command: str = ""
    """The command that resumes this run."""

    def follow_metrics(self, first_step: int = 0) -> Commentary:
        """Connects the metrics to the diagnosis and the sinks, once the folder has been started or resumed."""
        config = as_saved(self.session.config)
        commentary = Commentary(config, self.folder.read_metrics())
        sinks = self.stack.enter_context(Sinks(self.session.config.logger, self.folder.path, config, first_step))
        self.folder.listeners += [sinks.write, commentary.hear]
        return commentary


@asynccontextmanager
async def opened(
    source: ConfigSource, overrides: Sequence[str], mode: Mode, *, quiet: bool
) -> AsyncIterator[tuple[Session, Display, AsyncExitStack]]:
    switch_off_telemetry()
    display = Display(Console(quiet=quiet, highlight=False))
    async with AsyncExitStack() as stack:
        stack.enter_context(naming_a_full_disk())
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        stack.enter_context(display.showing(panel=mode in ("train", "eval")))
        yield await open_session(source, overrides, mode, stack), display, stack


@asynccontextmanager
async def running(
    source: ConfigSource,
    overrides: Sequence[str],
    mode: Mode,
    *,
    quiet: bool,
    after: Run | None = None,
    torchrun: Torchrun | None = None,
) -> AsyncIterator[Run]:
    """A run that comes `after` another has its folder, and what is left of its time."""
    started = after.started if after else time.monotonic()
    async with opened(source, overrides, mode, quiet=quiet) as (session, display, stack):
        path = after.folder.path if after else session.config.run_dir or _new_run_dir(source)
        session, folder = open_folder(path, session, stack)
        logger.info("Run folder: %s", folder.path)
        run = Run(session, folder, display, stack, started, torchrun, _command(mode, source, overrides, session))
        try:
            yield run
        except asyncio.CancelledError:
            logger.info("To go on from what was saved: %s", run.command)
            raise


def _command(mode: Mode, source: ConfigSource, overrides: Sequence[str], session: Session) -> str:
    run_dir = session.config.run_dir
    if any(is_object(value) for _, value in flattened(session.config.model_dump())):
        return f"run the same program with run_dir={run_dir}"
    if isinstance(source, Mapping):
        return shlex.join(["ramet", mode, f"{run_dir}/config.yaml"])
    kept = [override for override in overrides if not override.startswith("run_dir=")]
    return shlex.join(["ramet", mode, str(source), *kept, f"run_dir={run_dir}"])


def open_folder(path: Path, session: Session, stack: AsyncExitStack) -> tuple[Session, RunFolder]:
    """Locks the folder and logs to it. The session that is returned has it as its `run_dir`."""
    limit = session.config.max_saved_rollouts_gib
    folder = stack.enter_context(RunFolder(path, int(limit * 2**30) if limit else None))
    stack.enter_context(_logging_to(folder.path / "logs" / "ramet.log"))
    folder.gauges = session.provider.take_metrics
    return session.with_settings(run_dir=folder.path), folder


def _new_run_dir(source: ConfigSource) -> Path:
    name = "run" if isinstance(source, Mapping) else Path(source).stem
    path = stem = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}").resolve()
    numbers = count(2)
    while path.exists():
        path = Path(f"{stem}-{next(numbers)}")
    return path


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
