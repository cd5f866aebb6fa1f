"""`ramet convert`: a NeMo RL recipe becomes a config, and a report says what has become of each key."""

import sys
from collections.abc import Iterable
from pathlib import Path

from ramet.config.keys import ANY_NAME, fields, section_of
from ramet.config.schema import Config
from ramet.config.validate import validate
from ramet.errors import ConfigError
from ramet.integrations.nemo_rl import conversion
from ramet.integrations.nemo_rl.draft import Schema
from ramet.integrations.nemo_rl.report import report
from ramet.integrations.nemo_rl.writing import as_yaml
from ramet.runtime.files import replace_file
from ramet.runtime.terminal import printable


def convert(recipe: Path, overrides: Iterable[str], output: Path | None) -> None:
    template_file = output.resolve().with_name(f"{output.stem}.jinja") if output else None
    converted = conversion.convert(recipe, overrides, schema(), template_file)
    if output is None:
        print(as_yaml(converted, None), end="", flush=True)
        print(f"\n{printable(report(converted))}", file=sys.stderr)
    else:
        files = {output: as_yaml(converted, output.resolve().parent)}
        if template_file and converted.template:
            files[template_file] = converted.template
        _create(files)
        print(f"{printable(report(converted))}\nWrote {' and '.join(map(str, files))}.")


def schema() -> Schema:
    """A recipe has a single `verifiers` environment, whose keys stand directly under `env.vf`."""
    named = {key.replace(f"env.vf.{ANY_NAME}", "env.vf"): field for key, field in fields(Config)}
    fixed = {key: field for key, field in named.items() if ANY_NAME not in key}
    sections = {key for key, field in fixed.items() if section_of(field.annotation)}
    return Schema(fixed, sections, lambda values: validate(values, "train")[1])


def _create(files: dict[Path, str]) -> None:
    for path in files:
        if path.exists() or path.is_symlink():
            raise ConfigError(f"{path} exists already; remove it, or name another file")
    for path, text in files.items():
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from error
        replace_file(path, text.encode())
