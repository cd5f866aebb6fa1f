"""What a run's steps ran with. `setups.jsonl` has a line for its start, and one for each resume with a change."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ramet.runs.saved_rollouts import read_lines
from ramet.runtime.encoding import dumps
from ramet.runtime.files import replace_file

SETUPS = "setups.jsonl"


@dataclass(frozen=True, slots=True)
class Setup:
    config: dict[str, Any]
    """Every value, with masked secrets."""
    fingerprints: dict[str, str]
    """Identify the files and models behind the config."""
    first_step: int = 0


def read_setups(folder: Path, config: dict[str, Any]) -> list[Setup]:
    """A folder of format version 1 has only its `config`, and the fingerprints of its checkpoints."""
    if (folder / SETUPS).exists() and (folder / SETUPS).stat().st_size:
        return [Setup(**line) for _, _, line in read_lines(folder / SETUPS)]
    states = sorted(folder.glob("checkpoints/step_*/state.json"), key=lambda path: (len(str(path)), path))
    for state in reversed(states):
        with suppress(ValueError, LookupError):  # It is damaged, which whoever opens it will say.
            return [Setup(config, json.loads(state.read_bytes())["fingerprints"])]
    return [Setup(config, {})]


def setup_at(setups: Sequence[Setup], step: int) -> Setup:
    return next(setup for setup in reversed(setups) if setup.first_step <= step)


def continued(setups: Sequence[Setup], step: int, setup: Setup) -> list[Setup]:
    """Those up to `step`, followed by this one if it differs."""
    kept = [each for each in setups if each.first_step <= step]
    is_same = dumps(replace(setup, first_step=kept[-1].first_step)) == dumps(kept[-1])
    return kept if is_same else [*kept, replace(setup, first_step=step + 1)]


def write_setups(folder: Path, setups: Sequence[Setup]) -> None:
    replace_file(folder / SETUPS, b"".join(dumps(asdict(setup)) + b"\n" for setup in setups))
