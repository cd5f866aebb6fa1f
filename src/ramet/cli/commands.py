"""The `ramet` command. It exits with 2 for a wrong config or file, and with 1 for a failed run."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import ramet
from ramet.cli.allocator import keep_freed_memory
from ramet.report.text import printable

app = typer.Typer(
    help="Train language models by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or a packaged recipe such as quickstart.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings to change, as dotted.key=value.")]


@app.command()
def train(config: ConfigArgument, overrides: Overrides = None) -> None:
    """Train a model, or resume the run in run_dir."""
    keep_freed_memory()
    with _exit_codes():
        ramet.train(config, overrides or ())


@app.command("eval")
def evaluate(config: ConfigArgument, overrides: Overrides = None) -> None:
    """Score a model on the validation data, without training."""
    keep_freed_memory()
    with _exit_codes():
        ramet.evaluate(config, overrides or ())


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(help="The folder of a training run.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model folder to make.")],
    checkpoint: Annotated[str, typer.Option(help="best, latest, or a step.")] = "best",
    precision: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
) -> None:
    """Write a checkpoint as a model folder that is ready to serve."""
    with _exit_codes():
        step = ramet.export(run_dir, output, checkpoint=checkpoint, precision=precision)
    print(f"Wrote step {step} to {output} in {precision}.")


@contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        yield
    except ramet.RametError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, ramet.ConfigError) else 1) from error
    except KeyboardInterrupt as interrupt:
        print("Interrupted. Training with the same run_dir resumes from the last checkpoint.", file=sys.stderr)
        raise typer.Exit(130) from interrupt


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write any character, and one that the terminal lacks must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="ramet")
