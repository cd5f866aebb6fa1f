"""Honours a server's `Retry-After` for all of this process's callers of it."""

import asyncio
import random
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from ramet.errors import retry_after_of

_LONGEST_S = 120
_JITTER = 0.2
_pauses: dict[str, tuple[float, float]] = {}
"""For each server: when its pause ends, and how long it is."""


def pause(server: str, retry_after: str) -> None:
    seconds = min(_seconds(retry_after), _LONGEST_S)
    if seconds > 0:
        _pauses[server] = max(_pauses.get(server, (0, 0)), (time.monotonic() + seconds, seconds))


def pause_for(caller: str, error: BaseException) -> None:
    asked = retry_after_of(error)
    if asked is not None:
        pause(caller, asked)


def is_paused(server: str) -> bool:
    return server in _pauses and time.monotonic() < _pauses[server][0]


async def wait_for(server: str) -> None:
    """Callers go on at slightly different times, so the first to be refused again can stop the others."""
    while is_paused(server):
        end, length = _pauses[server]
        await asyncio.sleep(end - time.monotonic() + random.SystemRandom().uniform(0, _JITTER * length))


def _seconds(retry_after: str) -> float:
    """It is a number of seconds or a date."""
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
