"""Workspaces in a whole config, under the commands."""

import pytest

from ramet import ConfigError
from ramet.chat.messages import tool_call
from ramet.config.load import read_config
from support.workspaces import needs_bubblewrap, sandboxes

CLASS = """
import ramet

class custom(ramet.Environment):
    async def rollout(self, episode):
        await episode.generate()
        await self.run_tools(episode)

    def score(self, episode):
        return episode.messages[-1]["content"] == "Row 0\\n"
"""


def copying(request):
    if request["messages"][-1]["role"] == "tool":
        return "Done"
    assert [tool["function"]["name"] for tool in request["tools"]] == ["python", "shell"]
    return {"role": "assistant", "content": "", "tool_calls": [tool_call("c", "shell", '{"command": "tee out < in"}')]}


@pytest.mark.parametrize(
    ("workspace", "beside", "problem"),
    [
        ({"files": "."}, {}, "files: holds the config"),
        ({"files": "absent"}, {}, "files: there is no folder"),
        ({"readable": ["train.jsonl"]}, {}, "readable: would show the model"),
        ({"files": "tests", "check_files": "tests"}, {}, "check_files: lies within files"),
        ({"check": "python rewards.py"}, {}, "check: cannot see rewards.py"),
        ({"check": ["pytest", "./tests"]}, {}, "check: cannot see the folder ./tests"),
        ({"check": None, "reward_from": "output"}, {"reward": "rewards.py:noise"}, "reward_from: has no effect"),
        ({"tools": ["shell"]}, {"agent": ["python", "rewards.py"]}, "tools: has no effect with an agent"),
    ],
)
def test_a_config_that_would_leak_or_mislead_is_refused(project, workspace, beside, problem):
    project.write("tests/test_a.py", "")
    project.configure(env={"main": {"workspace": {"check": "true"} | workspace, **beside}})
    _, problems = read_config(project.config, (), "train")
    assert any(each.startswith(f"env.main.workspace.{problem}") for each in problems), problems


def test_the_code_that_generates_the_rows_is_not_shown(project):
    project.write("task/rows.py", "def rows(): return []")
    workspace = {"check": "true", "readable": ["task"]}
    project.configure(env={"main": {"workspace": workspace}}, data={"train": {"generator": "task/rows.py:rows"}})
    _, problems = read_config(project.config, (), "train")
    assert any("would show the model" in each and "rows.py" in each for each in problems), problems


@needs_bubblewrap
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["check", "class", pytest.param("server", marks=pytest.mark.thorough)])
def test_evaluating_and_rescoring(project, endpoint, kind):
    endpoint.script = copying
    project.ask(endpoint)
    project.write("custom.py", CLASS)
    project.write("check.py", "exit(open('/workspace/out').read() != open('expected').read())")
    project.write("hidden/expected", "Row 0\n")
    project.write_rows("train.jsonl", [{"prompt": f"{n}", "workspace_files": {"in": f"Row {n}\n"}} for n in (0, 1)])
    section = {"workspace": {"check": ["python", "check.py"], "check_files": "hidden"}, "server": kind == "server"}
    project.configure(env={"main": {"type": "custom.py:custom", "workspace": {}} if kind == "class" else section})
    run = project.evaluate()
    assert sorted((line["row"]["prompt"], line["reward"]) for line in run.rollouts("validation")) == [
        ("0", 1),
        ("1", 0),
    ]
    (saved,) = run.path.glob("rollouts/*.jsonl")
    assert [line["reward"] for line in project.rescore(saved)] == [
        each["reward"] for each in run.rollouts("validation")
    ]
    assert sandboxes() == []


@needs_bubblewrap
def test_rows_are_checked_before_the_model_loads(project):
    names = ["test.py", "../test.py", "tset.py"]
    project.write_rows("train.jsonl", [{"prompt": name, "check_files": {name: ""}} for name in names])
    project.configure(env={"main": {"workspace": {"check": ["python", "test.py"]}}})
    with pytest.raises(ConfigError, match=r"(?s)line 2.*the name '\.\./test\.py'.*line 3.*the check runs test\.py"):
        project.train()
