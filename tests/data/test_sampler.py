"""The choice of training rows: by the user's sampler, and by weights that change on a resume."""

import json

import pytest
import torch

from ramet import ConfigError, RunError
from ramet.commands.check import check
from support.project import run_command

SAMPLERS = """
    import os
    import random
    import signal

    import numpy as np

    class Weakest:
        def __init__(self, fault="None"):
            self.fault = fault

        def start(self, rows, seed):
            self.rows, self.seen, self.extra = rows, [], None
            self.random = np.random.default_rng(seed)
            self.offered = {each.name: [rows[index]["id"] for index in each.indices] for each in rows.sources}

        def next_rows(self, count):
            weights = np.ones(len(self.rows))
            for index, _, rewards in self.seen:
                weights[index] += 10 * (len(rewards) - sum(rewards))
            return self.random.choice(len(weights), count, p=weights / weights.sum())

        def observe(self, index, group):
            assert group.row == self.rows[index]
            self.seen.append([index, group.row["id"], [rollout.reward for rollout in group.rollouts]])
            if len(self.seen) == int(os.environ.get("KILL_AT", 0)):
                os.kill(os.getpid(), signal.SIGKILL)
            if len(self.seen) == 5:
                exec(self.fault)

        def state_dict(self):
            random = self.random.bit_generator.state
            return {"random": random, "seen": self.seen, "offered": self.offered, "extra": self.extra}

        def load_state_dict(self, state):
            self.random.bit_generator.state, self.seen = state["random"], state["seen"]

    class Forgetful(Weakest):
        def next_rows(self, count):
            return random.choices(range(len(self.rows)), k=count)

    class Unsaved(Weakest):
        def state_dict(self):
            return {"weights": np.ones(3)}

    class Beyond(Weakest):
        def next_rows(self, count):
            return [len(self.rows)] * count

    class Partial:
        def next_rows(self, count):
            return [0] * count
"""
SAMPLER = "data.sampler=samplers.py:Weakest"


@pytest.fixture
def project(project):
    project.write("samplers.py", SAMPLERS)
    project.write_rows("more.jsonl", [{"prompt": f"More {index}", "id": 100 + index} for index in range(12)])
    project.score_in_process()
    return project


def sampler_state(run):
    path = run.path / "checkpoints" / run.checkpoints()[-1] / "state.json"
    return json.loads(path.read_text())["data"]["sampler"]["state"]


def assert_seen_once(run):
    """The sampler has seen every group that a step took, in the ledger's order."""
    taken = [line for line in run.accounted() if line["outcome"] != "unused"]
    ids = [line["row_index"] + 100 * (line["source"] == "more.jsonl") for line in taken]
    assert [row_id for _, row_id, _ in sampler_state(run)["seen"]] == ids


def test_a_sampler_is_offered_only_training_rows_and_sees_every_group(project):
    project.write_rows("few.jsonl", [{"prompt": f"Row {index}", "id": index} for index in range(1, 12, 2)])
    project.use("def custom(answer, row): return None if row['id'] >= 106 else len(answer) / 100")
    more = {"path": "more.jsonl", "split_validation_size": 4}
    project.configure(data={"train": ["train.jsonl", more], "validation": "few.jsonl"})
    run = project.train(SAMPLER, "grpo={max_num_steps: 99, num_prompts_per_step: 5, max_val_samples: 99}")
    held_out = {line["row"]["id"] for line in run.rollouts("validation")}
    state = sampler_state(run)
    assert state["offered"] == {
        "train.jsonl": [0, 2, 4, 6, 8, 10],
        "more.jsonl": sorted(set(range(100, 112)) - held_out),
    }
    assert len(run.accounted()) == 6 + 8
    assert_seen_once(run)
    assert {(row_id >= 106, len(rewards)) for _, row_id, rewards in state["seen"]} == {(True, 0), (False, 4)}


@pytest.mark.slow
def test_a_killed_run_resumes_as_if_unbroken(project, monkeypatch):
    settings = [SAMPLER, "grpo.max_num_steps=4", "checkpointing.save_period=2", "env.main.reward=rewards.py:noise"]
    with monkeypatch.context() as patch:
        patch.setenv("KILL_AT", "8")
        assert run_command("train", project.config, *settings).returncode == -9
    resumed, whole = project.train(*settings), project.train(*settings, "run_dir=whole")
    assert "Resuming from" in resumed.log() and sampler_state(resumed) == sampler_state(whole)
    assert resumed.without_timing() == whole.without_timing() and torch.equal(resumed.weights(4), whole.weights(4))


@pytest.mark.slow
def test_open_prompts_are_replayed_and_seen_once_under_staleness(project):
    settings = [SAMPLER, "grpo={max_trajectory_age_steps: 1, max_num_steps: 5, max_num_epochs: 2}"]
    with pytest.raises(RunError, match=r"After \d+ prompts: the hook Weakest of data\.sampler raised TypeError"):
        project.train(*settings, "data.args.fault='self.next_rows = None'")
    unused = {line["group_id"]: line["row_index"] for line in project.run.accounted() if line["outcome"] == "unused"}
    run = project.train(*settings)
    assert unused and unused.items() <= {(line["group_id"], line["row_index"]) for line in run.accounted()}
    assert len(run.accounted()) == 15 and "unused" not in run.outcomes()
    assert_seen_once(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"), [("1 / 0", "raised ZeroDivisionError"), ("self.extra = {1: 2}", "has a state that JSON")]
)
def test_a_fault_names_the_sampler_and_the_row_and_the_run_is_saved(project, fault, words):
    project.configure(data={"train": "train.jsonl", "args": {"fault": fault}})
    with pytest.raises(RunError, match=rf"Row \d+ of train\.jsonl: the hook Weakest of data\.sampler {words}"):
        project.train(SAMPLER, "grpo.max_num_steps=3")
    assert project.run.checkpoints() == ["step_2"] and len(project.run.accounted()) == 6
    assert len(sampler_state(project.run)["seen"]) == 3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Forgetful", "chose other rows from the same state"),
        ("Unsaved", "has a state that JSON would not give back unchanged: .*array"),
        ("Beyond", r"returned \[12, .* from next_rows, not a list of 8 indices from 0 to 11"),
        ("Partial", "should be a class that also has the methods .*'observe'"),
        ("Gone", "does not exist"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_before_a_model_loads(project, name, words):
    with pytest.raises(ConfigError, match=f"{name} .*{words}"):
        check(project.config, [f"data.sampler=samplers.py:{name}"], static=True)


@pytest.mark.slow
def test_new_weights_hold_from_the_resume_on_and_each_source_keeps_its_position(project):
    def train(first, second, steps, *others):
        sources = f"data.train=[{{path: train.jsonl, weight: {first}}}, {{path: more.jsonl, weight: {second}}}]"
        grpo = f"grpo={{max_num_steps: {steps}, num_prompts_per_step: 4, num_generations_per_prompt: 2}}"
        return project.train(sources, grpo, "data.shuffle=false", *others)

    train(3, 1, 2)
    train(1, 3, 3)
    ledger = train(1, 3, 4).accounted()
    places = {name: [line for line in ledger if line["source"] == name] for name in ("train.jsonl", "more.jsonl")}
    assert [line["step"] for line in places["train.jsonl"]] == [1, 1, 1, 2, 2, 2, 3, 4]
    assert all([line["row_index"] for line in lines] == list(range(8)) for lines in places.values())


@pytest.mark.slow
def test_a_sampler_can_join_and_leave_a_run(project):
    project.train("grpo.max_num_steps=1")
    run = project.train(SAMPLER)
    assert "no state of the sampler Weakest" in run.log() and len(sampler_state(run)["seen"]) == 3
    assert len(project.train("grpo.max_num_steps=3").accounted()) == 9
