"""Tells whether a checkpoint's files are still what was written."""

import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

_CHUNK = 1 << 24
_THREADS = 8


def checksums(folder: Path) -> dict[str, str]:
    """Of every file below the folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in files}


def differences(folder: Path, expected: Mapping[str, str]) -> Iterator[str]:
    for name, checksum in expected.items():
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif _checksum(folder / name) != checksum:
            yield f"{name} is not what was saved"


def _checksum(path: Path) -> str:
    """A CRC-32 of the CRC-32s of the file's chunks, which are read in parallel."""
    with ThreadPoolExecutor(_THREADS) as pool:
        chunks = pool.map(partial(_of_chunk, path), range(0, path.stat().st_size, _CHUNK))
        return f"{zlib.crc32(b''.join(chunks)):08x}"


def _of_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return zlib.crc32(file.read(_CHUNK)).to_bytes(4)
