"""The real TensorBoard, and the real Weights & Biases in its offline mode."""

import shutil

import pytest

from ramet import ConfigError

EventAccumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator").EventAccumulator
EventFileWriter = pytest.importorskip("tensorboard.summary.writer.event_file_writer").EventFileWriter

TENSORBOARD = "logger.tensorboard_enabled=true"


def scalars(run, tag):
    return [
        (event.step, event.value) for event in EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars(tag)
    ]


def test_tensorboard_has_each_step_once_also_after_a_resume(project):
    more = TENSORBOARD, "data.validation=held-out.jsonl", "grpo.val_at_start=true", "checkpointing.save_period=1"
    run = project.train(*more)
    shutil.rmtree(run.path / "checkpoints" / "step_2")
    project.train(*more, "grpo.max_num_steps=3")
    assert scalars(run, "train/env/main/reward") == list(enumerate(map(pytest.approx, run.column("reward")), 1))
    first, last = map(pytest.approx, run.column("reward", "validation"))
    assert scalars(run, "validation/reward") == [(0, first), (3, last)]


def test_a_sink_that_fails_does_not_end_the_run(project, monkeypatch):
    def add_event(self, event):
        if event.step:
            raise OSError("no space left")

    monkeypatch.setattr(EventFileWriter, "add_event", add_event)
    run = project.train(TENSORBOARD)
    assert run.column("step") == [1, 2] and run.log().count("tensorboard failed, and gets no more metrics") == 1


def test_wandb_settings_without_wandb_are_refused(project):
    with pytest.raises(ConfigError, match=r"logger\.wandb: has no effect"):
        project.train("logger.wandb.project=mine")


@pytest.mark.slow
def test_wandb_gets_the_metrics_and_no_secret(project, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(project.path))
    project.use("def custom(answer, row, api_key):\n  return 0.8125")
    try:
        run = project.train("logger={wandb_enabled: true, wandb: {project: trials}}", "env.main.args.api_key=hunter2")
    finally:
        wandb.teardown()
    (records,) = (path.read_bytes() for path in run.path.glob("wandb/offline-run-*/*.wandb"))
    assert all(part in records for part in (b"trials", b"train/env/main/reward", b"0.8125", b"<secret>"))
    assert b"hunter2" not in records
