"""Tunes glibc's allocator. That affects the whole process, so only the command does it, and never the Python API."""

import ctypes
import os
import platform

# Each parameter's number in malloc.h and its value, under the environment variable that takes precedence.
_PARAMETERS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**31 - 1),
    "MALLOC_TOP_PAD_": (-2, 1 << 28),
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_ARENA_MAX": (-8, 1),
}


def keep_freed_memory() -> None:
    """Reuse freed tensors' pages. By default each large one goes back to the kernel, and the next is faulted in anew.

    Only the main arena can hold large blocks, hence one arena for all threads.
    """
    if platform.libc_ver()[0] == "glibc":
        for variable, (parameter, value) in _PARAMETERS.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(parameter, value)
