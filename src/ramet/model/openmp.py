"""Lets torch's CPU threads spin between operators while the cores are free, and sleep while they are contended.

Spinning saves a tenth of a step. But beside another busy process, a thread spins on the very core that the thread it
waits for needs. GNU OpenMP reads its spin count only at start-up, yet hardly spins while it manages more threads than
there are cores. So a team of idle threads switches spinning off, and no result changes, as it would with fewer threads.
"""

import ctypes
import os
import threading
import time
from contextlib import suppress
from functools import cache

import torch

from ramet.runtime.cores import longest_wait, usable_cores, waiting_times

_PERIOD_S = 0.25
_CONTENDED = 0.25
_FREE = 0.12
"""Shares of the time that a thread waits for a core. Waking from sleep alone takes some."""


@cache
def _library() -> ctypes.CDLL | None:
    with suppress(OSError, AttributeError):
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    return None


def release_team() -> None:
    """End the OpenMP threads that the calling thread has started, so that they do not count as a team of idle ones."""
    library = _library()
    if library is not None:
        library.omp_pause_resource_all(1)


@cache
def share_cores() -> None:
    """From now on, for the whole process. The user's own settings of OpenMP hold."""
    if not os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
    is_set = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    library = _library()
    if library is not None and not is_set and torch.get_num_threads() > 1:
        threading.Thread(target=_watch, args=[library], name="ramet-contention", daemon=True).start()


def _watch(library: ctypes.CDLL) -> None:
    spins, before = True, waiting_times()
    while True:
        time.sleep(_PERIOD_S)
        after = waiting_times()
        share = longest_wait(before, after) / _PERIOD_S
        before = after
        if spins and share > _CONTENDED:
            _start_idle_team(library)
            spins = False
        elif not spins and share < _FREE:
            release_team()
            spins = True


def _start_idle_team(library: ctypes.CDLL) -> None:
    do_nothing = library.omp_get_thread_num
    library.GOMP_parallel(do_nothing, None, len(os.sched_getaffinity(0)) + 1, 0)
