"""The packaged recipes on their real model."""

import pytest

from support.project import Run, run_command


def train(recipe, folder, *overrides):
    result = run_command("train", recipe, f"run_dir={folder}", "policy.device=cpu", *overrides, timeout=900)
    assert result.returncode == 0, result.stderr
    return Run(folder)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_quickstart_teaches_its_task(tmp_path):
    short = "grpo={max_num_steps: 20, val_at_start: false, max_val_samples: 64}"
    result = run_command("train", "quickstart", f"run_dir={tmp_path}", "policy.device=cpu", short, timeout=1200)
    assert result.returncode == 0, result.stderr
    run = Run(tmp_path)
    assert run.column("reward")[0] < 0.4 and run.column("reward", "validation")[0] >= 0.9
    assert max(run.column("token_mult_prob_error")) < 1.001
    assert "Diagnosis: no warnings." in result.stdout and "warning: " not in result.stdout


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.thorough
def test_the_tools_recipe_trains_on_its_tool_calls(tmp_path):
    """Two steps only, as the whole recipe takes ten minutes."""
    short = ["grpo={max_num_steps: 2, val_at_start: false, val_at_end: false}", "checkpointing.enabled=false"]
    result = run_command("train", "tools", f"run_dir={tmp_path}", "policy.device=cpu", *short, timeout=1200)
    assert result.returncode == 0, result.stderr
    run = Run(tmp_path)
    assert min(run.column("tool_calls_per_sample")) > 0.3 and min(run.column("grad_norm")) > 0
    assert max(run.column("token_mult_prob_error")) < 1.001 and run.column("branches_per_sample") == [0, 0]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.thorough
def test_the_mcp_recipe_learns_to_use_its_server(tmp_path):
    result = run_command("train", "mcp", f"run_dir={tmp_path}", "policy.device=cpu", timeout=1200)
    assert result.returncode == 0, result.stderr
    before, after = Run(tmp_path).column("reward", "validation")
    assert before < 0.7 and after > 0.8


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.thorough
def test_rl_learns_the_tags_only_after_sft(tmp_path):
    alone = train("tags", tmp_path / "alone", "grpo={max_num_steps: 4, max_val_samples: 8}")
    assert set(alone.outcomes()) == {"no_signal"}
    start = train("tags-sft", tmp_path / "sft").path / "checkpoints/step_6/model"
    before, after = train("tags", tmp_path / "rl", f"policy.model_name={start}").column("reward", "validation")
    assert before < 0.9 <= after


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.thorough
def test_rl_learns_the_task_of_reasoning_gym(tmp_path):
    start = train("reverse-sft", tmp_path / "sft").path / "checkpoints/step_2/model"
    before, after = train("reverse", tmp_path / "rl", f"policy.model_name={start}").column("reward", "validation")
    assert before < 0.5 and after > 0.7
