"""Tunes Python's garbage collector. That affects the whole process, so only Ramet's own processes do it."""

import atexit
import gc

_YOUNG_PASSES_FOR_A_FULL_ONE = 1000


def collect_old_garbage_rarely() -> None:
    """Full passes over the growing heap are a third of the time that torch and transformers take to import.

    Young cycles, such as an exception's that holds tensors, are collected as promptly as before.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_PASSES_FOR_A_FULL_ONE)


def skip_collection_at_exit() -> None:
    """Saves a second once torch is loaded. Objects in cycles are not finalised, so it is not for users' code."""
    atexit.register(gc.freeze)
