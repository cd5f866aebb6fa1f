"""The commands as Python functions."""

import asyncio
import logging
import os
import time
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from rich.console import Console

from ramet.cli import exporting
from ramet.cli.inputs import open_inputs
from ramet.config.load import ConfigSource, name_of
from ramet.config.schema import Mode
from ramet.errors import RametError, RunError, describe
from ramet.loop.run_folder import RunFolder
from ramet.records import RunResult
from ramet.report.display import Display

logger = logging.getLogger("ramet")


def train(config: ConfigSource, overrides: Iterable[str] = (), *, quiet: bool = False) -> RunResult:
    """Train a model, or resume if `run_dir` holds a checkpoint.

    `config` is a YAML file, the name of a packaged recipe, or a mapping. `overrides` look like `"dotted.key=value"`.
    Raises `ConfigError` if the config or a file that it names is wrong, and `RunError` if the run fails.
    """
    return _wait_for(_run(config, overrides, "train", quiet))


def evaluate(config: ConfigSource, overrides: Iterable[str] = (), *, quiet: bool = False) -> RunResult:
    """Score a model on the validation data, or on the training data if there is none. Arguments are as in `train`."""
    return _wait_for(_run(config, overrides, "eval", quiet))


def export(
    run_dir: str | PathLike[str],
    output: str | PathLike[str],
    *,
    checkpoint: str | int = "best",
    precision: str = "float32",
) -> int:
    """Write a run's `"best"`, `"latest"` or numbered checkpoint to a new model folder, and return its step."""
    _switch_off_telemetry()
    return exporting.export(Path(run_dir).expanduser(), Path(output).expanduser(), str(checkpoint), precision).step


async def _run(source: ConfigSource, overrides: Iterable[str], mode: Mode, quiet: bool) -> RunResult:
    _switch_off_telemetry()
    display = Display(Console(quiet=quiet, highlight=False))
    async with AsyncExitStack() as stack:
        stack.enter_context(display.showing())
        inputs = open_inputs(source, [overrides] if isinstance(overrides, str) else overrides, mode, stack)
        # Imported only now, so that a wrong config is reported without waiting for torch.
        from ramet.cli import wiring

        folder = stack.enter_context(RunFolder(inputs.config.run_dir or _new_run_dir(name_of(source))))
        stack.enter_context(_logging_to(folder.path / "logs" / "ramet.log"))
        logger.info("Run folder: %s", folder.path)
        inputs = inputs.in_folder(folder.path)
        return await (wiring.train if mode == "train" else wiring.evaluate)(wiring.Run(inputs, folder, display, stack))


def _switch_off_telemetry() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")


def _new_run_dir(name: str) -> Path:
    stem = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}").resolve()
    return next(path for n in count(1) if not (path := Path(f"{stem}-{n}") if n > 1 else stem).exists())


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Keep the log in a file. An unforeseen error leaves its traceback there, and goes on as a `RunError`."""
    path.parent.mkdir(exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    except Exception as error:
        logger.exception("The run ended with an error.")
        if isinstance(error, RametError):
            raise
        raise RunError(f"{describe(error)} (the traceback is in {path})") from error
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        handler.close()


def _wait_for(run: Coroutine[Any, Any, RunResult]) -> RunResult:
    """Run to the end, in a thread of its own if this one has an event loop already, as a notebook's has."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _wait_in_thread(run)
    return asyncio.run(run)


def _wait_in_thread(run: Coroutine[Any, Any, RunResult]) -> RunResult:
    loop = asyncio.new_event_loop()
    task = loop.create_task(run)

    def drive() -> RunResult:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.get_loop().run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(drive).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
