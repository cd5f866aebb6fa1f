"""Finds a model's files on this machine, without torch and without asking the Hub."""

from contextlib import suppress
from pathlib import Path


def folder_of_model(name: str, file: str = "config.json") -> Path | None:
    """The folder that `name` is, or the one in the Hub's cache that has this file of it."""
    from huggingface_hub import try_to_load_from_cache  # Slow to import, and not every command needs it.

    with suppress(ValueError, OSError):
        found = str(Path(name, file)) if Path(name).is_dir() else try_to_load_from_cache(name, file)
        return Path(found).parent if isinstance(found, str) else None
    return None
