"""Python objects in the configs of the Python API."""

import importlib
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import ramet
from support.project import Run, read_lines
from support.sharded import SMOOTH, TWO_RANKS, assert_same

ROWS = [{"prompt": f"Row {index}", "id": index} for index in range(12)]
KEY = "k3Yq8-zX1p-77Lm2"


def config_of(project, **sections):
    return yaml.safe_load(project.config.read_text()) | sections


def train(project, *overrides, **sections):
    return ramet.train(config_of(project, **sections), overrides, quiet=True)


@pytest.fixture
def evaluate(project, endpoint):
    project.ask(endpoint)

    def run(env=None, **sections):
        sections = {"env": {"main": env or {"reward": lambda answer, row: 1}}, "data": {"train": ROWS[:2]}} | sections
        return Run(ramet.evaluate(config_of(project, **sections), quiet=True).run_dir)

    return run


def rewards(run):
    return {line["raw_reward"] for line in run.rollouts("validation")}


@pytest.mark.slow
def test_objects_train_as_files_do_and_resume(project):
    files = project.train("run_dir=files", "data.validation=held-out.jsonl", "grpo.val_at_end=true")
    sections = {
        "data": {"train": ROWS, "validation": datasets.Dataset.from_list(read_lines("held-out.jsonl"))},
        "env": {"main": {"reward": lambda answer, row: sum(answer.encode()) % 97 / 97}},
    }
    train(project, "grpo.max_num_steps=1", **sections)
    result = train(project, "grpo.val_at_end=true", **sections)
    assert project.run.weights(2).equal(files.weights(2))
    assert "has changed;" not in project.run.log()

    frame = pd.DataFrame(result.metrics)
    assert frame[["split", "step"]].to_numpy().tolist() == [
        ["train", 1],
        ["validation", 1],
        ["train", 2],
        ["validation", 2],
    ]
    assert frame.query("split == 'train'").reward.tolist() == files.column("reward")
    assert train(project, **sections).metrics == result.metrics

    saved = (project.run.path / "config.yaml").read_text()
    assert "<python list of 12 rows>" in saved and "<python Dataset of 4 rows>" in saved and "Row 1" not in saved
    with pytest.raises(ramet.ConfigError, match=r"env.main.reward: was the function .*<lambda>.*Run the program again"):
        ramet.train("run/config.yaml")
    assert ramet.export("run", "model") == 2
    in_their_place = [
        "data.train=train.jsonl",
        "data.validation.validation=held-out.jsonl",
        "env.main.reward=rewards.py:noise",
    ]
    assert ramet.train("run/config.yaml", [*in_their_place, "grpo.max_num_steps=3"], quiet=True).steps == 3


def test_a_resume_notices_changed_rows_and_code(project):
    def paying(amount):
        return {"main": {"reward": lambda answer, row: amount * len(answer)}}

    train(project, "grpo.max_num_steps=1", data={"train": ROWS}, env=paying(1))
    with pytest.raises(ramet.ConfigError, match="cannot resume"):
        train(project, data={"train": [*ROWS[:-1], {"prompt": "Other", "id": 11}]}, env=paying(1))
    train(project, data={"train": ROWS}, env=paying(2))
    assert ":lambda has changed; results may not be comparable" in project.run.log()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("def f(a, r): return 1", "def f(a, r): return 2"),
        ("def g(): return 1\ndef f(a, r): return g()", "def g(): return 2\ndef f(a, r): return g()"),
        ("N = 1\ndef f(a, r): return sum(N for _ in a)", "N = 2\ndef f(a, r): return sum(N for _ in a)"),
        ("class F:\n def __call__(s, a, r): return s.n\nf = F()\nf.n = 1", "f = F()\nf.n = 2"),
    ],
)
def test_a_baseline_knows_code_that_has_no_source_file(evaluate, before, after):
    def defined(*sources):
        namespace = {"__name__": "__main__"}
        exec("\n".join(sources), namespace)
        return {"reward": namespace["f"]}

    evaluate(defined(before), run_dir="base")
    assert (evaluate(defined("", "", before), eval={"baseline": "base"}).path / "comparison.json").exists()
    with pytest.raises(ramet.ConfigError, match=r"other rules, as env\.main\.reward changed"):
        evaluate(defined(before, after), run_dir="other", eval={"baseline": "base"})


def test_rows_stand_wherever_a_file_does(evaluate, endpoint):
    table = datasets.Dataset.from_dict({"question": ["From a table"]})
    validation = {
        "plain": [{"prompt": "Keep ${seed} and ???", "path": "a/b", "dataset": "mine"}],
        "mapped": {"path": table, "columns": {"prompt": "question"}},
        "several": [[{"prompt": "First"}], {"dataset": ({"prompt": "Second"},)}, "held-out.jsonl"],
    }
    run = evaluate(data={"validation": validation}, seed=np.int64(3))
    assert Counter(line["set"] for line in run.rollouts("validation")) == {"plain": 1, "mapped": 1, "several": 6}
    asked = {request["messages"][0]["content"] for request in endpoint.requests}
    assert asked >= {"Keep ${seed} and ???", "From a table", "First", "Second"}


def test_every_kind_of_code_runs_in_this_process(evaluate, endpoint):
    class Game(ramet.Environment):
        def __init__(self, prize):
            self.prize = prize

        def score(self, episode):
            return self.prize

    class Judge:
        async def compare(self, conversation, responses, principle, reference):
            judges.append(self)
            return [4.0] * len(responses), {}

    def look() -> str:
        """Look around."""
        return "A door."

    def agent(base_url, row):
        seen.append(row["id"])

    seen, judges = [], []
    assert rewards(evaluate({"type": Game, "args": {"prize": 2}})) == {2}
    assert rewards(evaluate({"type": Game(3)})) == {3}
    assert rewards(evaluate({"group_reward": partial(lambda n, answers, row: [n] * len(answers), 5)})) == {5}
    assert rewards(evaluate({"reward": "rewards.py:constant", "tools": [look]})) == {0.7}
    assert endpoint.requests[-1]["tools"][0]["function"]["name"] == "look"
    built = Judge()
    endpoint.script = lambda request: str(request["seed"])
    for judge in (Judge, built):
        evaluate({"timeout_s": 60}, judges={"main": {"type": judge}}, eval={"num_repeats": 2})
    assert judges[0] is not built and judges[-1] is built
    with pytest.raises(ramet.RunError):
        evaluate({"agent": agent, "reward": "rewards.py:constant"})
    assert set(seen) == {0, 1}
    with pytest.raises(ramet.ConfigError, match="is an instance, so args have no effect"):
        evaluate({"type": Game(3), "args": {"prize": 2}})


def test_objects_in_args_arrive_as_they_are(project, evaluate):
    project.write("counting.py", "def count(answer, row, to):\n  to['calls'][0][row['id']] += 1\n  return 1")
    calls = Counter()
    run = evaluate({"reward": "counting.py:count", "args": {"to": {"calls": [calls]}}})
    assert calls == {0: 1, 1: 1}
    assert "<python instance of collections.Counter>" in (run.path / "config.yaml").read_text()


@dataclass
class Client:
    api_key: str

    def __call__(self, answer, row, other=None):
        if row["id"]:
            raise ValueError(f"{self} is refused")
        return 1


def test_no_secret_leaks_from_a_repr(evaluate):
    run = evaluate({"reward": Client(KEY), "args": {"other": Client(KEY + "2")}, "on_error": "unscored"})
    texts = [path.read_text() for path in run.path.rglob("*") if path.is_file()]
    assert any("is refused" in text for text in texts) and not any(KEY in text for text in texts)
    with pytest.raises(ramet.ConfigError, match="a tool without a name") as error:
        evaluate({"reward": Client("other"), "tools": [partial(print, token=KEY)]})
    assert KEY not in str(error.value)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"env": {"main": {"reward": lambda a, r: 1, "server": True}}}, "reward: <python func.*server: true.*module"),
        ({"env": {"main": {"reward": lambda a, r: 1, "grader_timeout_s": 1}}}, "do without grader_timeout_s"),
        (
            {"env": {"main": {"reward": "rewards.py:noise", "args": {"f": read_lines}, "server": True}}},
            "args.f: .* only in this process",
        ),
        (
            {
                "env": {
                    "main": {"reward": Client("")},
                    "nemo_gym": {"shards": [{"name": "a", "environments": ["main"]}]},
                }
            },
            "do without env.nemo_gym.shards",
        ),
        ({"env": {"main": {"reward": object()}}}, "cannot be called, and should be a function of"),
        (
            {"env": {"main": {"reward": max, "chat_template_kwargs": {"a": object()}}}},
            "kwargs.a: should be text, a number",
        ),
        ({"policy": {"model_name": Client(KEY)}}, r"model_name: should be a path, not <python instance of \S*Client>"),
        ({"data": {"train": pd.DataFrame(ROWS)}}, "data.train: should be a path, a list of rows or a datasets.Dataset"),
        ({"data": {"train": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}}, "choose one of its splits"),
        ({"data": {"train": {"dataset": ROWS, "split": "test"}}}, "split: has no effect"),
        ({"data": {"train": [*ROWS, {"question": "Why?"}]}}, "<python list of 13 rows>, item 13: no prompt"),
        ({"data": {"train": [{"prompt": "Hi", "check": lambda: 1}]}}, "item 1: check is a function.*Keep text"),
        ({"data": {"train": [{"prompt": "Hi", "right": [{"a", "b"}]}]}}, "item 1: right.0 is a set"),
        ({"data": {"train": []}}, "needs at least one entry"),
    ],
)
def test_an_object_that_cannot_work_is_refused(project, sections, message):
    sections = {"env": {"main": {"reward": lambda answer, row: 1}}} | sections
    with pytest.raises(ramet.ConfigError, match=message):
        ramet.train(config_of(project, **sections), quiet=True)
    assert not project.run.path.exists()


@pytest.mark.parametrize("apart", [{"grader_timeout_s": 20}, pytest.param({"server": True}, marks=pytest.mark.slow)])
def test_an_importable_function_reaches_a_worker(project, evaluate, monkeypatch, apart):
    project.write("lib/by_process.py", "import os\ndef apart(answer, row, pid): return float(os.getpid() != pid)")
    monkeypatch.syspath_prepend(project.path / "lib")
    monkeypatch.delitem(sys.modules, "by_process", raising=False)
    module = importlib.import_module("by_process")
    run = evaluate({"reward": module.apart, "args": {"pid": module.os.getpid()}, **apart})
    assert rewards(run) == {1}
    assert "reward: by_process:apart" in (run.path / "config.yaml").read_text()


def test_hooks_as_objects_train_and_resume(project):
    class Backwards:
        def start(self, rows, seed):
            self.left = len(rows)

        def next_rows(self, count):
            self.left -= count
            return range(self.left, self.left + count)

        def observe(self, index, group):
            pass

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    def loss(inputs, factor):
        return -factor * inputs.advantages * inputs.logprobs

    def run(steps):
        estimator = {"name": lambda group: [rollout.reward for rollout in group.rollouts]}
        stages = [lambda group: [1.0] * len(group.rollouts), lambda group: [3.0] * len(group.rollouts)]
        return train(
            project,
            f"grpo.max_num_steps={steps}",
            data={"train": ROWS, "sampler": Backwards()},
            env={"main": {"reward": lambda answer, row: 0}},
            shaping={"custom": stages},
            grpo=config_of(project)["grpo"] | {"adv_estimator": estimator},
            loss_fn={"custom": loss, "args": {"factor": torch.tensor(0.0)}},
        )

    run(1)
    metrics = run(2).metrics
    assert [line["row_index"] for line in project.run.ledger()] == [9, 10, 11, 6, 7, 8]
    assert {line["advantage"] for line in project.run.rollouts()} == {3}
    assert [(row["shaping/lambda_2"], row["grad_norm"]) for row in metrics] == [(2, 0), (2, 0)]
    assert "has changed;" not in project.run.log()


@pytest.mark.slow
def test_an_imported_loss_reaches_the_ranks_and_any_other_is_refused(project, monkeypatch):
    project.write("lib/own_loss.py", "def weighted(inputs, by): return -by * inputs.advantages * inputs.logprobs")
    monkeypatch.syspath_prepend(project.path / "lib")
    monkeypatch.delitem(sys.modules, "own_loss", raising=False)
    weighted = importlib.import_module("own_loss").weighted
    with pytest.raises(ramet.ConfigError, match=r"loss_fn.custom: <python partial.*dtensor_v2_cfg.*top of a module"):
        train(project, TWO_RANKS, loss_fn={"custom": partial(weighted, by=3)})
    alone = train(project, SMOOTH, "run_dir=alone", loss_fn={"custom": partial(weighted, by=3)})
    train(project, SMOOTH, TWO_RANKS, loss_fn={"custom": weighted, "args": {"by": 3}})
    assert_same(project.run, Run(alone.run_dir))
