"""Saving, resuming and exporting."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ramet
from ramet import ConfigError
from ramet.runs.checksums import checksums
from ramet.runs.folder import RunFolder
from support.models import TEMPLATE, tiny_module, tiny_tokenizer
from support.project import REWARDS, weights_in

FOUR_STEPS = ["grpo.max_num_steps=4", "data.validation=held-out.jsonl", "grpo={val_period: 1, val_at_start: true}"]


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


def test_changes_behind_the_same_paths_are_noticed(project):
    tiny_module().save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    settings = ["policy.model_name=model", "data.validation=held-out.jsonl"]
    project.train(*settings)
    tiny_module(scale=0.3).save_pretrained("model")
    project.write("rewards.py", REWARDS + "# Edited")
    project.write_rows("held-out.jsonl", [{"prompt": "Another"}])
    with pytest.raises(ConfigError, match="its weights have changed since the run began, so the KL term"):
        project.train(*settings, "loss_fn.reference_policy_kl_penalty=0.1")
    log = project.train(*settings, "grpo.max_num_steps=3", "shaping.reward_scaling.target_max=2").log()
    for name in ("the starting model", "rewards.py", "the validation set 'validation'", "reward_scaling.target_max"):
        assert f"{name} has changed" in log


class Planted:
    def __reduce__(self):
        return open, ("ran", "w")


def with_new_checksums(checkpoint):
    state = json.loads((checkpoint / "state.json").read_text())
    (checkpoint / "state.json").unlink()
    (checkpoint / "state.json").write_text(json.dumps(state | {"checksums": checksums(checkpoint)}))


def test_loading_a_checkpoint_runs_no_code_from_it(project):
    model = project.train().path / "checkpoints/step_2/model"
    assert {path.suffix for path in model.parent.rglob("*.*")} == {".json", ".safetensors", ".jinja"}
    (model / "planted.py").write_text("open('ran', 'w')")
    names = {"AutoConfig": "planted.Config", "AutoModelForCausalLM": "planted.Model"}
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | {"auto_map": names})
    )
    with_new_checksums(model.parent)
    model = project.train("grpo.max_num_steps=3").path / "checkpoints/step_3/model"
    (model / "model.safetensors").unlink()
    torch.save({"weight": Planted()}, model / "pytorch_model.bin")
    with_new_checksums(model.parent)
    with pytest.raises(ConfigError, match="cannot load the model"):
        project.train("grpo.max_num_steps=4")
    assert not (project.path / "ran").exists()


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


@pytest.mark.gpu
def test_a_run_moves_between_a_gpu_and_a_cpu(project):
    for steps, device in enumerate(["auto", "auto", "cpu", "auto"], start=1):
        run = project.train(f"grpo.max_num_steps={steps}", f"policy.device={device}")
    assert re.findall(r"parameters, (\w+ on [a-z]+)", run.log()).count("bfloat16 on cuda") == 3
    assert run.column("step") == [1, 2, 3, 4] and max(run.column("token_mult_prob_error")) < 1.05
    assert run.weights(4).dtype == torch.float32 and len(run.accounted()) == 12
