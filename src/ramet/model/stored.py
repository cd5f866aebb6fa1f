"""Tensors in safetensors files: `<stem>.safetensors`, or several that `<stem>.safetensors.index.json` lists."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ramet.errors import ConfigError, describe


class Stored(Mapping[str, Tensor]):
    """A tensor stays mapped to its file, so only the parts of it that are used are read."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._paths: dict[str, Path] = {}
        path = index = _index(folder, stem)
        try:
            files = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else [f"{stem}.safetensors"]
            for path in sorted({folder / file for file in files}):
                self._paths |= dict.fromkeys(_open(path).keys(), path)
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(f"cannot read {path}: {describe(error)}") from error
        self._last: tuple[Path, Any] | None = None

    def __getitem__(self, name: str) -> Tensor:
        # One file at a time, or the pages that were read would all stay resident.
        if self._last is None or self._last[0] != self._paths[name]:
            self._last = self._paths[name], _open(self._paths[name])
        tensor: Tensor = self._last[1].get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def write_index(folder: Path, stem: str, files: Mapping[str, str], total_bytes: int) -> None:
    """`files` names each tensor's file."""
    index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
    _index(folder, stem).write_text(json.dumps(index, indent=1), encoding="utf-8")


def _index(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.safetensors.index.json"


def _open(path: Path) -> Any:
    return safe_open(path, "pt")
