"""Notices what has changed between a checkpoint and the run that resumes it, in the config or behind its paths."""

import logging
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ramet.cli.inputs import Inputs
from ramet.config.saved import as_saved
from ramet.errors import ConfigError
from ramet.settings import flattened

logger = logging.getLogger(__name__)

MODEL = "the starting model"

_PROBES, _PROBE_BYTES = 256, 4096
_TEMPLATE_KEYS = (".prompt_file", ".prompt_template")


def named_files(config: Mapping[str, Any]) -> list[Path]:
    """The code and the templates of a saved config's environments, judges and sources."""
    values = dict(flattened([config["env"], config["judges"]]))
    paths = {Path(f"{value}:".partition(".py:")[0] + ".py") for value in values.values() if ".py:" in f"{value}:"}
    values |= flattened(config["data"], "data")
    paths |= {Path(str(value)) for key, value in values.items() if value and key.endswith(_TEMPLATE_KEYS)}
    # Gym's config may hold a template's text, which is too long a name for `Path.is_file`.
    return sorted(filter(os.path.isfile, paths))


def fingerprints(inputs: Inputs, model_folder: Path | None) -> dict[str, str]:
    found = {str(path): zlib.crc32(path.read_bytes()) for path in named_files(as_saved(inputs.config))}
    for name, tables in inputs.validation.items():
        found[f"the validation set {name!r}"] = zlib.crc32(repr([table.checksum for table in tables]).encode())
    model = model_fingerprint(model_folder)
    return {name: f"{value:08x}" for name, value in found.items()} | ({MODEL: model} if model else {})


def model_fingerprint(folder: Path | None) -> str | None:
    files = sorted(folder.glob("*.safetensors")) if folder else []
    return f"{zlib.crc32(b''.join(probe for path in files for probe in _probes(path))):08x}" if files else None


def _probes(path: Path) -> Iterator[bytes]:
    """Evenly spaced pieces, since training changes nearly every weight and a large model takes minutes to read."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for offset in range(0, size, max(_PROBE_BYTES, size // _PROBES)):
            file.seek(offset)
            yield file.read(_PROBE_BYTES)


def check_settings(inputs: Inputs, saved: Mapping[str, Any] | None) -> None:
    now = dict(flattened(as_saved(inputs.config)))
    before = dict(flattened(saved)) if saved else now
    if (model := before["policy.model_name"]) != now["policy.model_name"]:
        raise ConfigError(
            f"policy.model_name: {inputs.config.run_dir} holds a checkpoint of {model}, and training there would "
            "resume it. Use another run_dir for another model"
        )
    for key in dict.fromkeys([*now, *before]):
        old, new = before.get(key), now.get(key)
        if key.startswith("policy.lora") and old != new:
            raise ConfigError(f"{key}: was {old} when the checkpoint was made. Undo that, or use another run_dir")
        if key != "run_dir" and old != new and (old or new or (key in before and key in now)):
            logger.info("%s has changed from %s to %s.", key, old, new)


def check_files(before: Mapping[str, str], now: Mapping[str, str], *, needs_start: bool) -> None:
    for name in (name for name in before if now.get(name, before[name]) != before[name]):
        if name == MODEL and needs_start:
            raise ConfigError(
                "policy.model_name: its weights have changed since the run began, so the KL term or the adapter would "
                "rest on another model. Restore them, or start a new run_dir from a checkpoint"
            )
        effect = "the run goes on from its own weights" if name == MODEL else "results may not be comparable"
        logger.warning("Since the checkpoint, %s has changed; %s.", name, effect)
