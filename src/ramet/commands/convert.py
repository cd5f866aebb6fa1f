"""`ramet convert`: a NeMo RL recipe becomes a config, and a report says what has become of each key."""

import sys
from collections.abc import Iterable
from pathlib import Path

from ramet.errors import ConfigError
from ramet.integrations.nemo_rl import conversion
from ramet.integrations.nemo_rl.report import report
from ramet.integrations.nemo_rl.writing import as_yaml
from ramet.runtime.files import replace_file
from ramet.runtime.terminal import printable


def convert(recipe: Path, overrides: Iterable[str], output: Path | None) -> None:
    converted = conversion.convert(recipe, overrides)
    if output is None:
        print(as_yaml(converted, None), end="", flush=True)
        print(f"\n{printable(report(converted))}", file=sys.stderr)
    else:
        _create(output, as_yaml(converted, output.resolve().parent))
        print(f"{printable(report(converted))}\nWrote {output}.")


def _create(path: Path, text: str) -> None:
    if path.exists() or path.is_symlink():
        raise ConfigError(f"{path} exists already; remove it, or name another file")
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
    replace_file(path, text.encode())
