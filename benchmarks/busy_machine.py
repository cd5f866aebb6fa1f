"""A `short-prompt` step alone and beside one busy process, also with threads that always spin. See docs/speed.md."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from runs import train, workload

WAYS = {"Ramet": {}, "always spinning": {"GOMP_SPINCOUNT": "300000"}}


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def step_seconds(variables: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, variables):
        return train(Path(scratch, "run"), *workload("short-prompt")).median("seconds")


def main() -> None:
    print("| Threads | Alone | Beside a busy process | Ratio |", "|---" * 4 + "|", sep="\n")
    for name, variables in WAYS.items():
        alone = step_seconds(variables)
        with busy_process():
            beside = step_seconds(variables)
        print(f"| {name} | {alone:.1f} s | {beside:.1f} s | {beside / alone:.2f} |", flush=True)


if __name__ == "__main__":
    main()
