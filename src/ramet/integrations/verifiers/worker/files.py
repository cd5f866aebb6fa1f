"""The folder through which the run and a worker talk, until that serves."""

from pathlib import Path

PLACE_VARIABLE = "RAMET_PLACE"
"""The worker's port and the gateway's URL, as JSON. A worker that is started without them waits for `PLACE`."""

MEMBERS, ERROR, PLACE = "members.json", "error.json", "place.json"
POLL_PERIOD_S = 0.05


def rows_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.jsonl"


def publish(path: Path, text: str) -> None:
    """Write the file atomically, as the other side reads the file once it exists."""
    draft = path.with_suffix(".tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
