"""The `ramet` command. It exits with 2 for a wrong config or file, and with 1 for a failed run.

Each command imports what it needs itself, so that `--help` answers at once.
"""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

import ramet
from ramet.errors import Terminated
from ramet.report.text import server_table
from ramet.runtime.allocator import keep_freed_memory
from ramet.runtime.files import naming_a_full_disk
from ramet.runtime.garbage import collect_old_garbage_rarely, skip_collection_at_exit
from ramet.runtime.terminal import guard_library_logs, printable

_HEAD_PORT = 11000

app = typer.Typer(
    help="Train language models by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or a packaged recipe such as quickstart.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings to change, as dotted.key=value.")]


@app.command()
def init(folder: Annotated[Path, typer.Argument(help="Where to write it.")] = Path()) -> None:
    """Write a small environment, with data, a config and a test."""
    from ramet.commands.init import init

    with _exit_codes():
        init(folder)


@app.command()
def convert(
    recipe: Annotated[Path, typer.Argument(help="A NeMo RL recipe for GRPO, SFT or distillation.")],
    overrides: Overrides = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file to write, if not stdout.")] = None,
    gpu_memory: Annotated[
        float, typer.Option(min=1, max=100_000, metavar="GB", help="The size of the GPUs that the recipe must fit.")
    ] = 80,
) -> None:
    """Turn a NeMo RL recipe into a config. What it leaves behind is listed."""
    from ramet.commands.convert import convert

    with _exit_codes():
        convert(recipe, overrides or (), output, gpu_memory)


@app.command()
def check(
    config: ConfigArgument,
    overrides: Overrides = None,
    static: Annotated[bool, typer.Option("--static", help="Load no model, and sample nothing.")] = False,
    gpu_memory: Annotated[
        float | None,
        typer.Option(min=1, max=100_000, metavar="GB", help="With --static: plan the memory of a GPU of this size."),
    ] = None,
) -> None:
    """Try a config on a few prompts, and say whether it will learn."""
    from ramet.commands.check import check

    keep_freed_memory()
    with _exit_codes():
        check(config, overrides or (), static=static, gpu_gib=gpu_memory)


@app.command()
def train(config: ConfigArgument, overrides: Overrides = None) -> None:
    """Train a model, or resume the run in run_dir."""
    keep_freed_memory()
    with _exit_codes():
        ramet.train(config, overrides or ())


@app.command()
def view(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders of runs.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback. 0 takes a free one.")] = 0,
    export: Annotated[Path | None, typer.Option(help="Write one HTML file, and serve nothing.")] = None,
    force: Force = False,
    table: Annotated[bool, typer.Option("--table", help="Print the mean and the spread over seeds.")] = False,
    metric: Annotated[str | None, typer.Option(help="The table's, such as val:reward or train:grad_norm.")] = None,
) -> None:
    """Show runs' curves, diagnosis and rollouts in a browser."""
    from ramet.commands.view import view

    with _exit_codes(), suppress(KeyboardInterrupt):
        view(runs, port, export, force=force, table=table, metric=metric)


@app.command("eval")
def evaluate(config: ConfigArgument, overrides: Overrides = None) -> None:
    """Score a model on the validation data, without training. Given a run's folder, score all its checkpoints."""
    keep_freed_memory()
    with _exit_codes():
        ramet.evaluate(config, overrides or ())


@app.command()
def rescore(
    config: ConfigArgument,
    rollouts: Annotated[Path, typer.Option(help="A JSON Lines file of rollouts, Ramet's or Gym's.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write, with a line for each line.")],
    overrides: Overrides = None,
    force: Force = False,
) -> None:
    """Grade saved rollouts again, without loading a model."""
    with _exit_codes():
        ramet.rescore(config, overrides or (), rollouts=rollouts, output=output, force=force)


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(help="The folder of a training run.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model folder to make.")],
    checkpoint: Annotated[str, typer.Option(help="best, latest, or a step.")] = "best",
    precision: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a LoRA adapter alone, not merged.")] = False,
) -> None:
    """Write a checkpoint as a model folder that is ready to serve."""
    from ramet.commands.export import export

    with _exit_codes():
        step, reason = export(run_dir.expanduser(), output.expanduser(), checkpoint, precision, adapter=adapter)
    print(f"Wrote step {step} to {output} in {precision}.\n{reason}".strip())


@app.command()
def serve(
    config: ConfigArgument,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, the variable RAMET_TOKEN must be set.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The head server's; the others follow. 0 takes free ones.")
    ] = _HEAD_PORT,
) -> None:
    """Offer the config's environments as NeMo Gym servers."""
    from ramet.commands import serve
    from ramet.runtime.coroutines import run_async
    from ramet.session import run

    async def main() -> None:
        async with run.opened(config, overrides or (), "serve", quiet=False) as (session, _, stack):
            await serve.serve(session, host, port, stack)

    with _exit_codes(), suppress(KeyboardInterrupt):
        run_async(main())


@app.command()
def status(
    where: Annotated[
        str, typer.Argument(help="A head server's URL, or a run folder.")
    ] = f"http://127.0.0.1:{_HEAD_PORT}",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List servers and their health. Exits with 1 if one of them is down."""
    from ramet.commands import serve
    from ramet.runtime.coroutines import run_async

    with _exit_codes():
        servers = run_async(serve.status(where))
    print(json.dumps(servers, indent=1) if as_json else server_table(servers))
    raise typer.Exit(any(server["status"] != "success" for server in servers))


@contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        with naming_a_full_disk():
            yield
    except ramet.RametError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, ramet.ConfigError) else 1) from error
    except (KeyboardInterrupt, Terminated) as interrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(interrupt.status if isinstance(interrupt, Terminated) else 130) from interrupt


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write any character, and one that the terminal lacks must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    guard_library_logs()
    collect_old_garbage_rarely()
    skip_collection_at_exit()
    app(prog_name="ramet")
