import base64
import json
import shutil
import socket
import textwrap
import zlib

import psutil
import pytest

from ramet import ConfigError
from support.grading import grade

needs_bubblewrap = pytest.mark.skipif(shutil.which("bwrap") is None, reason="needs bubblewrap")


def case(code, inputs=("",), outputs=("ok",), **fields):
    tests = {"inputs": inputs, "outputs": outputs, **fields}
    return {"verifier_metadata": {"unit_tests": tests}}, f"```\nignored\n```\n```python\n{textwrap.dedent(code)}\n```"


def results(cases, **options):
    return [line["result"] for line in grade({"type": "code", "unit_test_timeout_secs": 1, **options}, cases)]


@pytest.mark.parametrize("sandbox", [pytest.param("bubblewrap", marks=needs_bubblewrap), "none"])
def test_programs_are_graded_by_their_tests(sandbox):
    double, numbers = "print(2 * int(input()))", ["1\n", "2\n", "3\n"]
    packed = base64.b64encode(zlib.compress(json.dumps({"inputs": ["4"], "outputs": ["8"]}).encode())).decode()
    method = "class Solution:\n  def f(self, a: List[int], b): print('noise'); return tuple(a + [b])"
    expected = [
        (case(double, numbers, ["2", " 4.0 \n", "6"]), [True] * 3),
        (case(double, numbers, ["2", "5", "6"]), [True, -2]),
        (case(double, [], [], packed=packed), [True]),
        (case("print('ok'); 1 / 0"), [-4]),
        (case("print('ok'); exit()"), [True]),
        (case("while True: pass"), [-3]),
        (case("while True: print('x' * 9999)"), [-4]),
        (case("print(pow(2, 5, 7), gcd(4, 6), *Counter('a'))", outputs=["4 2 a"]), [True]),
        (case(method, ["[1]\n2"], ["[1, 2]"], fn_name="f"), [True]),
        (case("def f(): return 0.1 + 0.2", [""], ["0.3"], fn_name="f"), [True]),
        (case("def f(): return 10**9 + 1", [""], ["1000000000"], fn_name="f"), [False]),
        ((case("")[0], "print('ok')"), []),
    ]
    assert results([each for each, _ in expected], sandbox=sandbox) == [result for _, result in expected]


@needs_bubblewrap
def test_the_sandbox_holds(tmp_path, monkeypatch):
    """Each program prints `ok` only if it gets what it should not. Without the sandbox, the first four do."""
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "private").write_text("ok")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        escapes = [
            case(f"print(open('{tmp_path}/private').read())"),
            case(f"import os; os.makedirs('{tmp_path}/made', exist_ok=True); print('ok')"),
            case(f"import socket; socket.create_connection({listener.getsockname()}, 1); print('ok')"),
            case("import os\nfor _ in range(20): os.fork() or (os.close(1), os.read(os.pipe()[0], 1))\nprint('ok')"),
            case("import os; os.environ['HOME']; print('ok')"),
            case("bytearray(600 << 20); print('ok')"),
        ]
        limits = {"memory_mib": 256}
        assert results(escapes, max_processes=8, **limits) == [[-4]] * 6
        assert not (tmp_path / "made").exists()
        assert results(escapes, sandbox="none", **limits) == [[True]] * 4 + [[-4]] * 2
    assert not [child for child in psutil.Process().children(recursive=True) if "_OPENED" in "".join(child.cmdline())]


def test_waiting_for_a_free_slot_does_not_count_against_the_deadline():
    slow = case("import time; time.sleep(0.3); print('ok')")
    assert results([slow] * 5, sandbox="none", num_processes=1, timeout_s=0.5) == [[True]] * 5


def test_without_a_sandbox_it_refuses_to_run(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.path))
    project.configure(env={"main": {"type": "code"}})
    with pytest.raises(ConfigError, match=r"needs bubblewrap.*`sandbox: none`"):
        project.train()


def test_a_row_without_tests_pays_nothing():
    empty, _ = grade({"type": "code", "sandbox": "none"}, [case("pass", [], []), case("pass")])
    assert empty["reward"] is None and "unit_tests should have" in empty["failure_reason"]
