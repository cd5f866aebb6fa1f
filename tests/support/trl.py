"""Runs scripts beside the real TRL. Its venv holds only TRL itself, so the rest is this interpreter's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

needs_trl = pytest.mark.peer("RAMET_TRL_VENV")


def run_with_trl(script, *arguments, timeout=300):
    """Runs the file in its own folder, and gives what it has printed."""
    (packages,) = Path(os.environ["RAMET_TRL_VENV"]).glob("lib/*/site-packages")
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(packages)]))
    variables = {"PYTHONPATH": search_path, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, script, *map(str, arguments)],
        cwd=Path(script).parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
