"""The folder through which the run and a worker talk, until that serves. Files appear whole."""

from pathlib import Path

PLACE_VARIABLE = "RAMET_PLACE"
"""The worker's port and the gateway's URL, as JSON. A worker that is started without them waits for `PLACE`."""

MEMBERS, ERROR, PLACE = "members.json", "error.json", "place.json"
POLL_PERIOD_S = 0.05


def rows_file(folder: Path, split: str) -> Path:
    return folder / f"{split}.jsonl"
