import subprocess
import sys

import pytest

from ramet import ConfigError, RunError
from support.counting import ROWS
from support.grading import said
from support.project import read_lines
from support.rollouts import tool_call


def rollout(prompt, text, **fields):
    return {"responses_create_params": {"input": prompt}, "response": {"output": [said(text)]}, "reward": 9.0, **fields}


def test_our_rollouts_get_the_new_reward_and_keep_the_rest(project):
    saved = project.train().path / "rollouts" / "train_000002.jsonl"
    arguments = [
        "rescore",
        project.config,
        "env.main.reward=rewards.py:constant",
        "--rollouts",
        saved,
        "--output",
        "new.jsonl",
    ]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ramet", *arguments], capture_output=True, text=True
    )
    assert "Wrote 12 rollouts" in result.stdout and "| torch\n" not in result.stderr.replace("  ", "")
    changed = {"reward": 0.7, "raw_reward": 0.7, "advantage": None}
    assert read_lines("new.jsonl") == [
        line | changed | {"previous_reward": line["reward"]} for line in read_lines(saved)
    ]


def test_gyms_rollouts_are_grouped_wherever_they_lie_and_stay_in_order(project):
    project.use(
        "def custom(answers, row):\n  return [len(a) / sum(map(len, answers)) + row['id'] for a in answers]",
        "group_reward",
    )
    lines = [
        rollout(f"Row {row}", "x" * length, _ng_task_index=row) for row, length in [(5, 1), (2, 2), (5, 3), (2, 2)]
    ]
    assert [line["reward"] for line in project.rescore(project.write_rows("in.jsonl", lines))] == [5.25, 2.5, 5.75, 2.5]


def test_rows_with_one_prompt_are_told_apart_or_not_scored(project):
    project.use("def custom(answer, row):\n  return row['id']")
    project.write_rows(
        "train.jsonl", [{"prompt": "Same", "id": index, "topic": topic} for index, topic in enumerate("aab")]
    )
    lines = [
        rollout("Same", "x", _ng_task_index=1),
        rollout("Same", "x", topic="b", _ng_task_index=7),
        rollout("Same", "x"),
    ]
    found = project.rescore(project.write_rows("in.jsonl", lines))
    assert [line["reward"] for line in found] == [1, 2, None] and "several rows" in found[2]["failure_reason"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n{oops", "line 2: not valid JSON"),
        ('{"answer": "a"}', "line 1: it has neither"),
        ("", "there are no rollouts"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_written(project, text, expected):
    with pytest.raises(ConfigError, match=expected):
        project.rescore(project.write("in.jsonl", text))
    assert not (project.path / "rescored.jsonl").exists()


def test_the_input_cannot_be_overwritten(project):
    with pytest.raises(ConfigError, match="one of the inputs"):
        project.rescore(project.write_rows("rescored.jsonl", [rollout("a", "b")]))


def test_a_rescoring_that_scores_nothing_fails(project):
    project.use("def custom(answer, row):\n  return row['expected']")
    with pytest.raises(RunError, match="KeyError: 'expected'"):
        project.rescore(project.write_rows("in.jsonl", [rollout("a", "b")]))


def test_a_rollout_that_an_outage_cut_off_stays_unscored(project, endpoint):
    def script(request):
        if len(request["messages"]) == 1:
            return tool_call("increment_counter", count=1)
        return "Done" if request["messages"][0]["content"] == "Add 1" else (400, "Gone")

    endpoint.script = script
    project.ask(endpoint)
    project.configure(env={"main": {"type": "counter"}})
    project.write_rows("train.jsonl", ROWS[:2])
    found = project.rescore(project.evaluate().path / "rollouts" / "validation_000000.jsonl")
    assert {line["row_index"]: line["reward"] for line in found} == {0: 1, 1: None}


def test_lines_that_only_share_a_prompt_keep_their_own_rows(project):
    project.use("def custom(answer, row):\n  return row['level']")
    lines = [rollout("Not in the data", "x", level=level) for level in (1, 2)]
    assert [line["reward"] for line in project.rescore(project.write_rows("in.jsonl", lines))] == [1, 2]
