import asyncio
import signal
import socket
import subprocess
import sys
import zipfile
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import psutil
import pytest

from ramet import ConfigError, RunError
from ramet.redaction import hiding
from ramet.runtime.processes import child
from ramet.runtime.processes.child import Command, Output
from ramet.runtime.servers.launcher import Launcher
from ramet.runtime.servers.ports import PortRange, reserved
from ramet.runtime.servers.supervisor import ServerSpec
from ramet.runtime.venvs import needs_of
from support.endpoint import fetch
from support.project import command, eventually

SERVER = """
import http.server, os, sys
exec(sys.argv[2])
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404); self.end_headers(); self.wfile.write(f"{os.getpid()} {sys.prefix}".encode())
    def log_message(self, *_): pass
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
STUBBORN = """
import signal, subprocess, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
for options in ({}, {"start_new_session": True}):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], **options)
"""


def entry(name, prelude="", **options):
    return ServerSpec(name, lambda python, ports: Command([python, "-c", SERVER, str(ports[name]), prelude]), **options)


def launch(launcher, entries):
    """What each server says of itself, while they all run."""

    async def main():
        async with launcher.running(entries) as servers:
            return {name: (server.url, fetch(server.url)[1]) for name, server in servers.items()}

    return asyncio.run(main())


def alive(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_entries_start_together_in_groups_of_their_own_and_are_logged(tmp_path, caplog):
    caplog.set_level("INFO", "ramet")
    # Each waits for all the others, so starting them one by one would never end.
    meet = f"open('{tmp_path}/%d.up' % os.getpgrp(), 'w'); print('key sesame')\n"
    meet += f"while len(os.listdir('{tmp_path}')) < 3: pass"
    with hiding(["sesame"]):
        launch(
            Launcher(tmp_path.parent / f"{tmp_path.name}-logs", startup_timeout_s=20),
            [entry(name, meet) for name in ("a", "b", "c/d")],
        )
    assert len(list(tmp_path.glob("*.up"))) == 3 and not psutil.Process().children()
    assert (tmp_path.parent / f"{tmp_path.name}-logs" / "c_d.log").read_text().startswith("key <secret>\n")
    assert "(b) key <secret>" in caplog.text and "sesame" not in caplog.text


@pytest.mark.parametrize(
    ("prelude", "expected"),
    [
        ("print('no licence'); sys.exit(3)", r"(?s)server c exited with code 3.*\(c\) no licence"),
        ("print('loading'); import time; time.sleep(60)", r"(?s)server c did not answer within 4 s.*\(c\) loading"),
    ],
)
@pytest.mark.slow
def test_a_failed_start_names_the_entry_and_ends_the_others(tmp_path, prelude, expected):
    """Failure mode 30."""
    with pytest.raises(RunError, match=expected):
        launch(Launcher(tmp_path, startup_timeout_s=4), [entry("a"), entry("b"), entry("c", prelude), entry("d")])
    assert not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_run_and_nothing_else_is_touched(project, endpoint, number):
    """Failure mode 30."""
    project.use(f"{STUBBORN}\ndef custom(answer, row):\n  open('scoring', 'w'); import time; time.sleep(120)")
    project.ask(endpoint)
    sleeping = [sys.executable, "-c", "import time; time.sleep(120)"]
    arguments = command("eval", project.config, "env.main.server=true")
    with subprocess.Popen(sleeping) as bystander, subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as run:
        assert eventually((project.path / "scoring").exists, 60)
        started = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
        ended = eventually(lambda: not alive(started))
        survived = bystander.poll() is None
        for process in (bystander, run, *alive(started)):
            process.kill()
    assert len(started) == 4 and ended and survived


def test_two_launchers_share_a_range_with_no_port_to_spare(tmp_path):
    """Failure mode 31."""
    with ExitStack() as stack:
        candidates = iter(PortRange().candidates())
        ports = {stack.enter_context(reserved("probe", candidates)) for _ in range(20)}
    launcher = Launcher(tmp_path, PortRange(disallowed=set(range(65536)) - ports))

    async def main():
        async with AsyncExitStack() as stack:
            runs = (launcher.running([entry(f"{run}{n}") for n in range(10)]) for run in "ab")
            return await asyncio.gather(*map(stack.enter_async_context, runs))

    assert {int(server.url.rpartition(":")[2]) for run in asyncio.run(main()) for server in run.values()} == ports


def test_a_port_lost_to_another_program_is_replaced(tmp_path):
    once = f"if not os.path.exists('{tmp_path}/once'): open('{tmp_path}/once', 'w'); sys.exit('Address already in use')"
    assert launch(Launcher(tmp_path), [entry("a", once), entry("b")]).keys() == {"a", "b"}


def test_a_fixed_port_that_is_taken_is_a_clear_error(tmp_path):
    """Failure mode 31."""
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match=r"a: its port \d+ .*in use"):
        launch(Launcher(tmp_path), [entry("a", port=taken.getsockname()[1])])


def test_ports_keep_clear_of_ray_and_the_disallowed():
    assert sorted(PortRange(9998, 20001, {9999}).candidates()) == [9998, 10000, 20000, 20001]


def wheel(folder, version):
    info = f"greeting-{version}.dist-info"
    with zipfile.ZipFile(folder / f"greeting-{version}-py3-none-any.whl", "w") as file:
        file.writestr("greeting.py", f"VERSION = {version}")
        file.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: greeting\nVersion: {version}\n")
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")


@pytest.mark.slow
def test_a_venv_is_isolated_built_once_and_reused_while_its_requirements_stand(tmp_path, monkeypatch):
    for name, value in {
        "OFFLINE": "1",
        "NO_INDEX": "1",
        "FIND_LINKS": tmp_path,
        "CACHE_DIR": tmp_path / "cache",
    }.items():
        monkeypatch.setenv(f"UV_{name}", str(value))
    (tmp_path / "requirements.txt").write_text("# Ours.\n-r pinned.txt\n")

    def venvs(version):
        wheel(tmp_path, version)
        (tmp_path / "pinned.txt").write_text(f"greeting=={version}")
        check = (
            f"import greeting, importlib.util as u; assert greeting.VERSION == {version} and not u.find_spec('pytest')"
        )
        entries = [entry(name, check, python=needs_of(tmp_path)) for name in "abc"]
        said = launch(Launcher(tmp_path / "logs", venv_dir=tmp_path / "venvs"), entries)
        builds = sum(path.read_text().count("Building its venv") for path in tmp_path.glob("logs/*.log"))
        return {Path(text.split()[1]) for _, text in said.values()}, builds

    (first, one_build), again, (changed, two_builds) = venvs(1), venvs(1), venvs(2)
    assert (len(first), one_build, two_builds) == (1, 1, 2) and again == (first, 1) and changed != first

    (tmp_path / "pinned.txt").write_text("greeting==3")
    with pytest.raises(RunError, match=r"(?s)the venv of a could not be built.*greeting"):
        launch(Launcher(tmp_path / "logs", venv_dir=tmp_path / "venvs"), [entry("a", python=needs_of(tmp_path))])


def test_a_log_that_cannot_be_written_hides_neither_the_exit_code_nor_a_last_line_without_an_end(tmp_path):
    output = Output("a", path=tmp_path)  # A folder, so every write raises.
    dying = Command([sys.executable, "-c", "print('first'); print('last', end=''); raise SystemExit(3)"])
    assert asyncio.run(child.run(dying, output.write)) == 3
    assert list(output.last_lines) == ["first", "last"]
