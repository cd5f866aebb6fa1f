"""An environment's server dies during a run."""

import psutil
import pytest

from ramet import RunError
from support.families import restart_at_the_first_model_call, unsteady_gym


@pytest.mark.slow
def test_a_restarted_server_never_grades_the_sessions_that_it_has_lost(counting, monkeypatch):
    counting.configure(env={"nemo_gym": unsteady_gym(counting)})
    reference, lives = counting.train("run_dir=reference"), counting.path / "lives"
    lives.unlink()
    restart_at_the_first_model_call(counting, monkeypatch, (counting.run.path / "servers.json").read_text)
    run = counting.train()
    assert [line["details"] for line in run.rollouts()] == [line["details"] for line in reference.rollouts()]
    assert run.metrics()[0]["num_infrastructure_retries"] == 3 and "unsteady is being restarted" in run.log()
    assert len(lives.read_text().split()) == 2 and not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_a_server_that_cannot_come_back_ends_the_run_with_the_first_cause(project, lag):
    """Failure mode 25."""
    source = """
        import os, pathlib

        if pathlib.Path("broken").exists():
            raise SystemExit(3)

        def custom(answer, row):
            if row["id"] == 9:
                pathlib.Path("broken").touch()
                print("the disk is on fire", flush=True)
                os._exit(7)
            return len(answer.encode())
    """
    project.use(source)
    project.configure(rollout_failure={"backoff_base_s": 0.2, "max_infra_attempts_per_prompt": 9})
    overrides = [
        "env.main.server=true",
        "data.shuffle=false",
        f"grpo={{max_num_steps: 4, max_trajectory_age_steps: {lag}}}",
    ]
    with pytest.raises(
        RunError, match=r"(?s)main cannot be restarted\. It had exited with code 7.*the disk is on fire"
    ):
        project.train(*overrides)
    assert "failed" not in project.run.outcomes() and project.run.accounted() and not psutil.Process().children()
    assert project.run.checkpoints() == [f"step_{project.run.column('step')[-1]}"]
