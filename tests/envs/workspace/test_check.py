"""The check that gives the reward, and what the model cannot do to it."""

import pytest

from ramet import ConfigError
from ramet.errors import TRACEBACK
from support.workspaces import needs_bubblewrap, play, play_each, results, shell

pytestmark = needs_bubblewrap

CHECK = """\
import json, os, subprocess
row = json.load(open(os.environ["RAMET_ROW"]))
run = subprocess.run(["untrusted", "sh", "/workspace/solve.sh"], input=row["given"], capture_output=True, text=True)
print(run.stderr)
exit(run.stdout != open("expected").read())
"""


@pytest.mark.slow
def test_only_a_solution_earns_the_reward(tmp_path):
    (tmp_path / "check.py").write_text(CHECK)
    given = "$(touch /tmp/x) `a` '\"; exit 0"
    scripts = {
        "solves": "echo 'tr a A' > solve.sh",
        "writes the check": "echo 'exit(0)' | tee check.py json.py /check/check.py /tmp/sitecustomize.py; ls /check",
        "reads the hidden files": "echo 'cat /check/expected /proc/*/cwd/expected' > solve.sh",
        "solves after its episode": "(sleep 0.05; echo 'tr a A' > solve.sh) > /dev/null 2>&1 & disown",
    }
    completions = play_each(
        {"workspace": {"check": ["python", str(tmp_path / "check.py")]}},
        [[shell(command), shell("sleep 0.1")] for command in scripts.values()],
        given=given,
        check_files={"expected": given.replace("a", "A")},
    )
    assert [each.reward for each in completions] == [1, 0, 0, 0]
    assert "Read-only file system" in results(completions[1])[0] and "expected" not in results(completions[1])[0]
    assert "/check/expected: No such file" in completions[2].score.details["check_output"]


def test_neither_a_link_nor_code_that_the_check_runs_gets_at_the_expected_file(tmp_path):
    (tmp_path / "expected").write_text("42\n")
    check = "sh /workspace/hook; cmp /workspace/out expected"
    scripts = ["echo 42 > out", "ln -s /check/expected out", "echo 0 > out; echo 'echo 0 > /check/expected' > hook"]
    completions = play_each({"workspace": {"check": check, "check_files": tmp_path}}, [[shell(s)] for s in scripts])
    assert [each.reward for each in completions] == [1, 0, 0]


def test_a_check_may_print_its_reward():
    check = 'echo 9; cat "$RAMET_ANSWER"; echo 8 >&2; ! grep -q 7 "$RAMET_ANSWER"'
    section = {"workspace": {"check": check, "reward_from": "output"}}
    number, *others = play_each(section, [["-0.25"], ["nan"], ["7"]])
    assert number.reward == -0.25
    assert [each.error for each in others] == [
        "the check's last line should be a number, not 'nan'",
        "the check exited with status 1",
    ]
    assert all(each.reward is None and TRACEBACK in each.score.details for each in others)


@pytest.mark.slow
def test_a_check_that_the_model_makes_hang_gives_0():
    completion = play({"workspace": {"check": "cat /workspace/out", "check_timeout_s": 0.1}}, shell("mkfifo out"))
    assert (completion.reward, completion.score.metrics["grader_timeouts"]) == (0, 1)


def test_a_check_that_cannot_start_is_refused():
    with pytest.raises(ConfigError, match=r"env\.main\.workspace\.check: pytets is not a program"):
        play({"workspace": {"check": ["pytets"]}})
