"""Whether a run goes on, which it does for as long as it holds its folder's lock. The lock dies with its process."""

import fcntl
from pathlib import Path
from typing import Literal, TypeAlias

from ramet.report.viewer.tail import read_span, stamp_of

State: TypeAlias = Literal["running", "ended", "failed", "unknown"]

_LOG = "logs/ramet.log"
_WRITTEN = (".lock", _LOG, "config.yaml", "metrics.jsonl")
_LOG_END_BYTES = 1 << 18
_STARTED = b" INFO Run folder: "
_FAILED = b" ERROR The run ended with an error."


class Activity:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state: State = "unknown"
        self._stamps: object = None

    def state(self) -> State:
        """Trying the lock holds it for an instant, in which a run could not start.

        So a lock that was free is tried again only after a write, which a run makes once it has the lock.
        """
        stamps = [stamp_of(self._folder / name) for name in _WRITTEN]
        if stamps != self._stamps or self._state in ("running", "unknown"):
            self._stamps = stamps
            self._state = self._look()
        return self._state

    def _look(self) -> State:
        try:
            with (self._folder / ".lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return "running"
        except FileNotFoundError:
            pass  # A copy of the folder may lack the file, and some releases of filelock remove it.
        except OSError:
            return "unknown"
        size = stamp_of(self._folder / _LOG).size
        log = read_span(self._folder / _LOG, max(0, size - _LOG_END_BYTES), size)
        return "failed" if log.rfind(_FAILED) > log.rfind(_STARTED) else "ended"
