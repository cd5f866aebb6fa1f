"""Tells whether a model's files have changed, without reading them whole."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ramet.model.folders import folder_of_model

MODEL = "the starting model"
"""Its name among a run's fingerprints."""
_PROBES, _PROBE_BYTES = 256, 4096
_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")


def model_fingerprint(model: str) -> str | None:
    """Of the weights alone."""
    folder = folder_of_model(model)
    files = sorted(folder.glob("*.safetensors")) if folder else []
    return _probed(files) if files else None


def whole_fingerprint(model: str) -> str:
    """With its tokenizer, template and configs."""
    folder = folder_of_model(model)
    return _probed(sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES) if folder else [])


def _probed(files: Iterable[Path]) -> str:
    return f"{zlib.crc32(b''.join(probe for path in files for probe in _probes(path))):08x}"


def _probes(path: Path) -> Iterator[bytes]:
    """Evenly spaced pieces, since training changes nearly every weight and a large model takes minutes to read."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for offset in range(0, size, max(_PROBE_BYTES, size // _PROBES)):
            file.seek(offset)
            yield file.read(_PROBE_BYTES)
