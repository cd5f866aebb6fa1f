"""`reasoning_gym`, some of whose scorers evaluate the answer."""

import json
import shutil

import pytest

from ramet import ConfigError
from support.grading import assert_rewards

needs_bubblewrap = pytest.mark.skipif(shutil.which("bwrap") is None, reason="needs bubblewrap")

COUNTDOWN = {"answer": "2*3", "metadata": {"source_dataset": "countdown", "numbers": [2, 3], "target": 6}}
LEGS = {"answer": 5, "metadata": {"source_dataset": "leg_counting"}}
INTEGRAL = {
    "answer": None,
    "metadata": {"source_dataset": "simple_integration", "integrand": "1/x + cos(x)", "variable": "x"},
}
PRODUCT = {"answer": "x**2 - 1", "metadata": {"source_dataset": "polynomial_multiplication"}}
SPIRAL = {"answer": "1 2 4 3", "metadata": {"source_dataset": "spiral_matrix"}}


@pytest.mark.slow
@needs_bubblewrap
def test_an_answer_that_runs_away_changes_no_later_reward():
    cases = [
        (COUNTDOWN, "<answer>9**9**9**9</answer>", 0),
        *[(COUNTDOWN, "<answer>2+3</answer>", 0.05), (COUNTDOWN, "<answer>3*2</answer>", 1)] * 4,
    ]
    found = assert_rewards({"type": "reasoning_gym", "grader_timeout_s": 2}, cases)
    assert [line["grader_timeouts"] for line in found[:2]] == [1, 0]


@pytest.mark.slow
def test_code_in_an_answer_is_not_run_or_paid_even_without_the_sandbox(tmp_path):
    writing = f"open({json.dumps(str(tmp_path / 'made'))}, 'w')"
    cases = [
        (COUNTDOWN, writing, 0.01),
        (COUNTDOWN, "len('aaaaaa') or 2 or 3", 0.01),
        (COUNTDOWN, "0x6 # 2 3", 0.01),
        (SPIRAL, writing, 0),
        (SPIRAL, "oracle_answer.split()", 0),
        (SPIRAL, "[1, 2, 4, 3]", 0.1),
        (PRODUCT, "expand((x - 1)*(x + 1))", 0),
        (PRODUCT, "((x - 1)*(x + 1)).expand()", 0),
        (PRODUCT, "-1 + x*x", 1),
        (INTEGRAL, repr(writing), 0),
        (INTEGRAL, f"sin({writing!r})", 0),
        (INTEGRAL, "integrate(1/x + cos(x), x)", 0),
        (INTEGRAL, "Integral(1/x + cos(x), x)", 0),
        (INTEGRAL | {"answer": "Integral(1/x + cos(x), x)"}, "Integral(1/x + cos(x), x)", 1),
        (INTEGRAL, "ln(2*x) + sqrt(4)*sin(x)/2 + pi + C", 1),
    ]
    tagged = [(row, f"<answer>{answer}</answer>", reward) for row, answer, reward in cases]
    assert_rewards({"type": "reasoning_gym", "sandbox": "none"}, tagged)
    assert not list(tmp_path.iterdir())


def test_an_answer_is_read_as_its_task_expects():
    board = {"answer": "1 2\n3 4", "metadata": {"source_dataset": "rearc", "output": [[1, 2], [3, 4]]}}
    cases = [
        (board, "<answer>1 2\n3 4</answer>", 1),
        (LEGS, r"<answer>\boxed{\text{5}}</answer>", 1),
        (LEGS, "<answer>15</answer>", 0),
        (COUNTDOWN | {"answer": "2+3"}, "<answer>2*3</answer>", None),
    ]
    assert_rewards({"type": "reasoning_gym", "sandbox": "none"}, cases)


def test_it_refuses_to_load_without_bubblewrap(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.path))
    project.configure(env={"main": {"type": "reasoning_gym"}})
    with pytest.raises(ConfigError, match=r"needs bubblewrap.*`sandbox: none`"):
        project.train()
