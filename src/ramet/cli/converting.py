"""`ramet convert`: a NeMo RL recipe becomes a config, and a report says what has become of each key."""

import sys
from collections.abc import Iterable
from pathlib import Path

from ramet.config.nemo import conversion
from ramet.config.nemo.report import report
from ramet.config.nemo.writing import as_yaml
from ramet.errors import ConfigError
from ramet.terminal import printable


def convert(recipe: Path, overrides: Iterable[str], output: Path | None) -> None:
    converted = conversion.convert(recipe, overrides)
    if output is None:
        print(as_yaml(converted, None), end="", flush=True)
        print(f"\n{printable(report(converted))}", file=sys.stderr)
    else:
        _create(output, as_yaml(converted, output.resolve().parent))
        print(f"{printable(report(converted))}\nWrote {output}.")


def _create(path: Path, text: str) -> None:
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError as error:
        raise ConfigError(f"{path} exists already; remove it, or name another file") from error
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
