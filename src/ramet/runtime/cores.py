"""How many cores this process has, and how much it has to wait for them. Only Linux tells."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Those that it may run on, or as many as its container's CPU quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, quotas())])


def quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores, of the process's control groups and of those above them, in either version of cgroups."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text(encoding="utf-8").splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            with suppress(OSError):
                quota, period = " ".join((folder / file).read_text(encoding="ascii") for file in files).split()
                if quota.isdigit():
                    yield int(quota) / int(period)


def waiting_times() -> dict[str, float]:
    """For how many seconds each of the process's threads has been ready to run, but without a core or throttled."""
    times = {}
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            times[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return times


def longest_wait(before: dict[str, float], after: dict[str, float]) -> float:
    """Threads that work together all go at the pace of the one that waits most."""
    return max((after[each] - before[each] for each in before.keys() & after.keys()), default=0.0)
