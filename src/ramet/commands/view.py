"""`ramet view`: serves the viewer until it is interrupted, writes it to a file, or prints a table."""

import asyncio
from pathlib import Path

from ramet.errors import ConfigError
from ramet.report.sweeps import sweep_table
from ramet.report.viewer import export as exporting
from ramet.report.viewer.runs import Runs
from ramet.report.viewer.server import serving
from ramet.runtime.coroutines import run_async
from ramet.runtime.files import check_output, replace_file
from ramet.runtime.terminal import printable


def view(
    runs: list[Path],
    port: int,
    export: Path | None,
    *,
    force: bool = False,
    table: bool = False,
    metric: str | None = None,
) -> None:
    if metric is not None and not table:
        raise ConfigError("--metric has no use without --table")
    if table and (port or export or force):
        raise ConfigError("--port, --export and --force have no use with --table, which only prints")
    if table:
        _print_table(Runs(runs), metric)
    elif export is None:
        run_async(_serve(Runs(runs), port))
    elif port:
        raise ConfigError("--port has no use with --export, which serves nothing")
    else:
        _write(Runs(runs), export, force=force)


def _print_table(runs: Runs, metric: str | None) -> None:
    for run in runs.named.values():
        run.check()
        run.metrics.read()
    print(sweep_table(runs.pools(), {name: run.metrics.lines for name, run in runs.named.items()}, metric))
    for name, run in runs.named.items():
        if "seed" not in run.config:
            print(f"{printable(name)} has written no config, and is left out.")


async def _serve(runs: Runs, port: int) -> None:
    async with serving(runs, port) as url:
        shown = printable(next(iter(runs.named))) if len(runs.named) == 1 else f"{len(runs.named)} runs"
        print(f"Showing {shown} until Ctrl-C, at {url}", flush=True)
        await asyncio.Event().wait()


def _write(runs: Runs, path: Path, *, force: bool) -> None:
    if any(path.resolve().is_relative_to(run.path) for run in runs.named.values()):
        raise ConfigError(f"--export: {path} lies in a run folder, and the viewer writes nothing there")
    if not path.parent.is_dir():
        raise ConfigError(f"--export: there is no folder {path.parent}")
    check_output(path, "--export", unless=None if force else "--force")
    result = exporting.export(runs)
    replace_file(path, result.html)
    print(f"Wrote {path} ({len(result.html) / 1e6:.1f} MB) with {result.held:,} of {result.total:,} rollouts.")
    if result.held < result.total:
        print("The others are left out for size. The curves, the ledger and the list of groups are whole.")
