"""Says what a run is waiting for, once it has made no progress for a while.

It looks from a thread of its own, so it also speaks when a user's `async` function blocks the event loop.
"""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ramet.errors import RunError
from ramet.records import Metrics, PromptGroupRecord
from ramet.training.observer import Observer
from ramet.training.settings import WatchdogSettings

logger = logging.getLogger(__name__)

_LISTED = 5


@dataclass
class Watchdog:
    """An `Observer` that forwards to another. Any report of activity, and any change of `pulse`, counts as progress."""

    observer: Observer
    settings: WatchdogSettings
    awaited: Callable[[], Sequence[str]]
    """Lists the running groups."""
    pulse: Callable[[], object] = lambda: None
    _activity: str = "starting"
    _since: float = 0.0
    _cause: str | None = None

    def started(self, step: int, total_steps: int) -> None:
        self.observer.started(step, total_steps)

    def working(self, activity: str) -> None:
        self._note(activity)
        self.observer.working(activity)

    def progressed(self, activity: str, done: int, total: int) -> None:
        self._note(f"{activity} {done}/{total}")
        self.observer.progressed(activity, done, total)

    def stepped(self, step: int, metrics: Metrics, records: Sequence[PromptGroupRecord]) -> None:
        self.observer.stepped(step, metrics, records)

    def validated(self, step: int, metrics: Metrics, records: Sequence[PromptGroupRecord]) -> None:
        self.observer.validated(step, metrics, records)

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        done = threading.Event()
        self._note("starting")
        try:
            async with asyncio.timeout(None) as timeout:

                def abort() -> None:
                    if not done.is_set() and not timeout.expired():
                        timeout.reschedule(0)

                arguments = (loop, threading.get_ident(), done, abort)
                thread = threading.Thread(target=self._watch, args=arguments, daemon=True)
                thread.start()
                try:
                    yield
                finally:
                    done.set()
                    await asyncio.to_thread(thread.join)
        except TimeoutError as error:
            if not timeout.expired():
                raise
            raise RunError(f"stall_watchdog: {self._cause}") from error

    def _note(self, activity: str) -> None:
        self._activity = activity
        self._since = time.monotonic()

    def _watch(
        self, loop: asyncio.AbstractEventLoop, thread: int, done: threading.Event, abort: Callable[[], None]
    ) -> None:
        last_pulse = self.pulse()
        stall_start = self._since
        threshold = self.settings.timeout_s
        while not done.wait(min(self.settings.timeout_s / 4, 5)):
            pulse = self.pulse()
            if pulse != last_pulse:
                last_pulse = pulse
                self._since = time.monotonic()
            if self._since != stall_start:
                stall_start = self._since
                threshold = self.settings.timeout_s
            waited = time.monotonic() - stall_start
            if waited < threshold:
                continue
            threshold = 2 * waited  # While one stall lasts, the pauses between its reports double.
            answered = threading.Event()
            loop.call_soon_threadsafe(answered.set)
            self._cause = self._report(waited, None if answered.wait(1) else thread)
            if self.settings.stall_action == "abort":
                loop.call_soon_threadsafe(abort)
            logger.warning("%s", self._cause)

    def _report(self, waited: float, blocked: int | None) -> str:
        awaited = self.awaited()
        lines = [f"No progress for {waited:.0f} s, while {self._activity}.", *awaited[:_LISTED]]
        if len(awaited) > _LISTED:
            lines.append(f"{len(awaited) - _LISTED} more groups are running.")
        frame = None if blocked is None else sys._current_frames().get(blocked)
        if frame:
            place = traceback.extract_stack(frame)[-1]
            lines.append(f"The event loop is blocked in {place.name} ({place.filename}, line {place.lineno}).")
        return "\n  ".join(lines)
