"""How many cores a process has, and torch's threads when they are contended."""

import json
import os
import subprocess
import sys

import pytest

from ramet.runtime.cores import longest_wait, quotas


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000\n", "pod/cpu.max": "200000 100000\n"}, [2]),
        # A container sees its own group at the top, under the name that its host has for it.
        (
            "3:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            [0.5],
        ),
        ("4:memory:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
        (None, {}, []),
    ],
)
def test_a_quota_is_found_in_either_version_of_cgroups(tmp_path, groups, files, expected):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quotas(tmp_path)) == expected


def test_only_threads_that_were_there_all_the_time_count():
    assert longest_wait({"1": 1.0, "2": 9.0, "3": 2.0}, {"1": 1.5, "3": 2.25, "4": 7.0}) == 0.5
    assert longest_wait({}, {}) == 0


PROGRAM = """
import json, os, time, torch
from ramet.model import openmp

def threads_and_result(share, expected):
    openmp.longest_wait = lambda *_: share
    deadline = time.monotonic() + 30
    while len(os.listdir("/proc/self/task")) != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    return len(os.listdir("/proc/self/task")), values.sum().item()

values = torch.rand(1 << 20)
values.sum()
openmp.longest_wait = lambda *_: 0
openmp.share_cores()
usual = len(os.listdir("/proc/self/task"))
team = len(os.sched_getaffinity(0))
steps = [(0, usual), (0.5, usual + team), (0, usual)]
print(json.dumps([[threads_and_result(share, count), count] for share, count in steps]))
"""


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs GNU OpenMP and two cores"
)
def test_an_idle_team_exists_only_under_contention_and_changes_no_result():
    variables = os.environ | {"OMP_NUM_THREADS": "2"}
    output = subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True, check=True).stdout
    found = json.loads(output)
    assert all(threads == expected for (threads, _), expected in found)
    assert len({total for (_, total), _ in found}) == 1
