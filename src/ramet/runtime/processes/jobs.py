"""How a process of Ramet's own is told what to do. Its job may hold secrets, so it is no argument."""

import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ramet.errors import ConfigError, RametError
from ramet.runtime.garbage import collect_old_garbage_rarely

_VARIABLE = "RAMET_JOB"


def job_variable(job: Mapping[str, Any]) -> dict[str, str]:
    return {_VARIABLE: json.dumps(job)}


def given_job() -> dict[str, Any]:
    """The job of this process. It can be read only once, since the process's own children must not see it."""
    job: dict[str, Any] = json.loads(os.environ.pop(_VARIABLE))
    return job


def run_job(work: Callable[[dict[str, Any]], None]) -> None:
    """The `main` of a launched server. The launcher takes the exit code 2 for a wrong config."""
    collect_old_garbage_rarely()
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        with suppress(KeyboardInterrupt):
            work(given_job())
    except RametError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
