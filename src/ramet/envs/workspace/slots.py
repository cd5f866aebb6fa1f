"""Gives each running program CPUs of its own, so that one with many busy processes cannot make another time out."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from ramet.runtime.cores import usable_cores

_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, asyncio.Queue[list[int]]]] = WeakKeyDictionary()


@asynccontextmanager
async def slot(num_slots: int | None) -> AsyncIterator[list[int]]:
    """Wait for a slot, and give its CPUs. Callers that ask for the same number share their slots."""
    cpus = sorted(os.sched_getaffinity(0))
    count = num_slots or usable_cores()
    pools = _pools.setdefault(asyncio.get_running_loop(), {})
    if count not in pools:
        pools[count] = asyncio.Queue()
        for index in range(count):
            pools[count].put_nowait(cpus[index::count] if count <= len(cpus) else cpus)
    own = await pools[count].get()
    try:
        yield own
    finally:
        pools[count].put_nowait(own)
