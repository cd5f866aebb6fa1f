"""Saving, resuming and exporting."""

import json
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ramet
from ramet import ConfigError
from ramet.loop.run_folder import RunFolder
from support.models import TEMPLATE
from support.project import run_command, weights_in

FOUR_STEPS = ["grpo.max_num_steps=4", "data.validation=held-out.jsonl", "grpo={val_period: 1, val_at_start: true}"]

SIGNALLING = """
import os
from rewards import noise

def custom(answer, row):
    if row["prompt"] == "Row 9" and "SIGNAL" in os.environ:
        os.kill(os.getpid(), int(os.environ.pop("SIGNAL")))
    return noise(answer, row)
"""


@pytest.mark.parametrize(
    "overrides",
    [[], ["policy.precision=bfloat16"], ["loss_fn.reference_policy_kl_penalty=0.1", "policy.scheduler.warmup_steps=3"]],
    ids=["float32", "bfloat16", "kl and warm-up"],
)
def test_a_resumed_run_continues_as_if_unbroken(project, overrides):
    whole = project.train(*FOUR_STEPS, *overrides, "run_dir=whole")
    project.train(*FOUR_STEPS, *overrides, "grpo.max_num_steps=2")
    resumed = project.train(*FOUR_STEPS, *overrides)
    assert "grpo.max_num_steps has changed from 2 to 4" in resumed.log()
    assert resumed.without_timing() == whole.without_timing()
    assert torch.equal(resumed.weights(4), whole.weights(4))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_a_run_that_was_stopped_in_a_step_resumes_without_gap_or_repeat(project, monkeypatch, number):
    project.use(SIGNALLING)
    overrides = [*FOUR_STEPS, "data.shuffle=false", "checkpointing.save_period=2"]
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", str(int(number)))
        stopped = run_command("train", project.config, *overrides)
    assert project.run.column("step") == [1, 2, 3] and project.run.checkpoints() == ["step_2"]
    if number == signal.SIGINT:
        assert stopped.returncode == 130 and "Traceback" not in stopped.stderr
        assert project.run.outcomes()[9:] == ["unused"] * 3

    (project.run.path / "checkpoints/tmp_step_3/model").mkdir(parents=True)  # As a kill during a save leaves it.
    resumed, whole = project.train(*overrides), project.train(*overrides, "run_dir=whole")
    assert resumed.checkpoints() == ["step_2", "step_4"] and resumed.ledger() == whole.ledger()
    assert [line["answer"] for line in resumed.rollouts()] == [line["answer"] for line in whole.rollouts()]
    assert resumed.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-3)


def test_a_finished_run_is_left_as_it_is(project):
    before = project.train().without_timing()
    assert project.train().without_timing() == before


def test_without_optimiser_state_a_resumed_run_says_so(project):
    project.train("checkpointing.save_optimizer=false")
    assert "the optimiser starts anew" in project.train("grpo.max_num_steps=3").log()


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.train=held-out.jsonl", r"the number of rows changed from \[12\] to \[4\]"),
        ("seed=1", "the shuffling seed changed from 42 to 1"),
        ("policy.model_name=other/model", "Use another run_dir for another model"),
    ],
)
def test_a_change_that_would_corrupt_a_run_is_refused(project, override, expected):
    before = project.train().without_timing()
    with pytest.raises(ConfigError, match=expected):
        project.train("grpo.max_num_steps=3", override)
    assert project.run.without_timing() == before


def test_a_checkpoint_of_a_later_format_is_refused(project):
    state = project.train().path / "checkpoints/step_2/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(ConfigError, match="has format version 99"):
        project.train()


def test_a_folder_in_use_or_with_other_files_is_refused(project):
    with RunFolder(project.run.path), pytest.raises(ConfigError, match="another run is using"):
        project.train()
    with pytest.raises(ConfigError, match=r"its config\.yaml would be overwritten"):
        project.train("run_dir=.")


@pytest.fixture
def peaked(project):
    """A run whose reward is highest at step 2 of 4."""
    project.use("def custom(answer, row):\n  return len(answer.encode()) / 99 + [2, 9, 5, 0][row['id'] // 3]")
    keep = "checkpointing={save_period: 1, keep_top_k: 2, metric_name: 'train:reward'}"
    return project.train("data.shuffle=false", "grpo.max_num_steps=4", keep)


def test_the_best_and_the_latest_checkpoints_are_kept(peaked):
    assert peaked.checkpoints() == ["step_2", "step_3", "step_4"]


@pytest.mark.parametrize(
    ("options", "step", "dtype"),
    [
        ({}, 2, torch.float32),
        ({"checkpoint": "latest", "precision": "bfloat16"}, 4, torch.bfloat16),
        ({"checkpoint": 3, "precision": "float16"}, 3, torch.float16),
    ],
)
def test_an_export_is_ready_to_serve(peaked, tmp_path, options, step, dtype):
    assert ramet.export(peaked.path, tmp_path / "out", **options) == step
    assert torch.equal(weights_in(tmp_path / "out"), peaked.weights(step).to(dtype))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_a_wrong_export_is_refused(peaked, project):
    for run_dir, output, options, expected in [
        (peaked.path, "out", {"checkpoint": 1}, "choose from best, latest, 2, 3, 4"),
        (peaked.path, "out", {"precision": "int4"}, "should be one of float32"),
        (peaked.path, project.path, {}, "would be overwritten"),
        (project.model_dir, "out", {}, "is not a run folder"),
    ]:
        with pytest.raises(ConfigError, match=expected):
            ramet.export(run_dir, output, **options)
