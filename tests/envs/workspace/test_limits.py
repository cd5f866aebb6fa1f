"""Programs that go past a limit fail, and harm nothing. Each stops by itself a little past its limit."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.project import eventually
from support.workspaces import needs_bubblewrap, play, playing, python, results, sandboxes, shell

pytestmark = needs_bubblewrap

LIMITS = {"disk_mib": 4, "max_files": 40, "max_processes": 8, "memory_mib": 128}
SECTION = {"workspace": {"check": "echo > /tmp/scratch && grep -q mine /workspace/own", **LIMITS}}
WORK = shell("echo mine > own && cat own | cat")

FORKING = """
import os, time
for made in range(12):
    try:
        if not os.fork():
            os.setsid(); time.sleep(20); os._exit(0)
    except BlockingIOError:
        break
print(made)
"""
OTHER_STORES = """
import ctypes, os
libc = ctypes.CDLL(None)
print(libc.memfd_create(b"a", 0), libc.shmget(0, 4096, 0o600), libc.unshare(0x10000000))
print([folder for folder in ("/", "/dev", "/usr/lib", "/check") if os.access(folder, os.W_OK)])
bytearray(160 << 20)
"""


def test_programs_that_fill_the_disk_or_fork_fail_and_harm_no_other_episode():
    bytes_in_all_folders = "for f in /workspace /tmp /dev/shm; do head -c 1500K /dev/zero > $f/big; done"
    inodes_in_all_folders = "touch /workspace/{1..15} /tmp/{1..15} /dev/shm/{1..15} 2>&1 | grep -c 'No space'"
    scripts = [
        [WORK, shell(bytes_in_all_folders), shell("du -ck big /tmp/big /dev/shm/big | tail -1")],
        [WORK, shell(inodes_in_all_folders)],
        [WORK, python(FORKING), shell("echo /proc/[0-9]*")],
        [WORK, python(OTHER_STORES), shell("head -c 34M /dev/zero | tr '\\0' y")],
        [WORK, shell("chmod 0 /workspace /tmp"), shell("chmod 755 /workspace")],
        [WORK, WORK, WORK],
    ]

    async def main():
        async with playing(SECTION) as player:
            together = await asyncio.gather(*(player.play(*script) for script in scripts))
            return [*together, await player.play(shell("ls -A . /dev/shm"), WORK)]

    completions = asyncio.run(main())
    full, many, forked, stored, _, sibling, later = (results(each)[1:] for each in completions)
    assert "No space left on device" in full[0] and full[1] == "4092\ttotal\n"
    assert 6 <= int(many[0]) <= 8
    assert forked == ["7\n", "/proc/1 /proc/2\n"]
    assert stored[0].startswith("-1 -1 -1\n[]\n") and "MemoryError" in stored[0]
    assert stored[1].endswith("[The program was stopped at the output limit.]")
    assert sibling == ["mine\n"] * 2 and later == ["mine\n"]
    assert results(completions[-1])[0] == ".:\n\n/dev/shm:\n"
    assert [each.reward for each in completions] == [1] * 7


def test_a_program_reaches_no_other_episode_no_file_of_the_run_and_no_server(tmp_path, monkeypatch):
    monkeypatch.setenv("RUN_SECRET", "hunter2")
    ledger = tmp_path / "ledger.jsonl"
    ledger.write_text("private")
    seen_from_outside = []

    def reading_the_other():
        """The batch barrier has waited for the other episode's first call, so its files are in place."""
        supervisors = [each.children()[0].pid for each in sandboxes()]
        paths = [f"/proc/{pid}/root/.private/disk/workspace/theirs" for pid in supervisors]
        seen_from_outside.extend(Path(path).read_text() for path in paths if Path(path).exists())
        return shell(f"cat {' '.join(paths)} theirs /tmp/theirs /dev/shm/theirs /.private/disk/*/theirs 2>/dev/null")

    async def main(port):
        async with playing(SECTION) as player:
            wait = shell("true")
            other = player.play(shell("echo private | tee theirs /tmp/theirs /dev/shm/theirs"), wait, shell("cat th*"))
            reading = shell(f"cat {ledger}; echo lost > {ledger}; echo $RUN_SECRET; : <> /dev/tcp/127.0.0.1/{port}")
            return await asyncio.gather(other, player.play(reading, reading_the_other))

    with socket.create_server(("127.0.0.1", 0)) as server:
        other, reader = map(results, asyncio.run(main(server.getsockname()[1])))
    assert other[-1] == "private\n" and seen_from_outside == ["private\n"]
    assert reader[0].count("No such file") == 2 and "Connection refused" in reader[0] and "hunter2" not in reader[0]
    assert reader[1] == "[The program exited with status 1.]"
    assert ledger.read_text() == "private"


@pytest.mark.slow
def test_cpu_time_is_limited():
    spinning = python("import time\nwhile time.process_time() < 2.5: pass\nprint('unlimited')")
    completion = play({"workspace": {"check": "true", "timeout_s": 1}}, spinning)
    assert results(completion) == ["[The program was stopped at the time limit.]"]


HOLDING = """
import asyncio
from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.envs.workspace.workspace import Job, Workspace
asyncio.run(Workspace(WorkspaceSettings(), []).run(Job(["/bin/sleep", "60"], {}, None, 100)))
"""


@pytest.mark.slow
def test_nothing_outlives_a_killed_run():
    with psutil.Popen([sys.executable, "-c", HOLDING]) as run:
        assert eventually(lambda: "sleep" in [each.name() for each in run.children(recursive=True)], 60)
        started = run.children(recursive=True)
        run.kill()
    assert eventually(lambda: not [each for each in started if _is_alive(each)])


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="changes the user, which needs root")
def test_all_holds_for_an_unprivileged_user():
    """The tests run in a mount namespace in which that user can reach the checkout and Python, wherever they lie."""
    root = Path(__file__).parents[3]
    command = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/root", "--perms", "1777"]
    command += ["--tmpfs", "/tmp"]
    for path in (root, Path(sys.prefix), Path(sys.base_prefix).resolve()):
        command += [part for parent in reversed(path.parents[:-1]) for part in ("--dir", parent)]
        command += ["--ro-bind", path, path]
    command += ["--chdir", root, "setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups", "--inh-caps=-all"]
    command += [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent]
    command += ["-k", "not (unprivileged or test_runs or cpu_time)"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "TORCH"))}
    variables |= {"HOME": "/tmp", "TMPDIR": "/tmp", "USER": "nobody", "LOGNAME": "nobody"}
    tests = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert tests.returncode == 0 and "skipped" not in tests.stdout, tests.stdout[-4000:] + tests.stderr[-2000:]
