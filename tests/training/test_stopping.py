"""Runs that are stopped, killed or short of room, and what they leave."""

import json
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from random import Random
from types import SimpleNamespace

import pytest
import torch

import ramet
from ramet import RunError
from support.project import command, eventually, read_lines, run_command

FOUR_STEPS = ["grpo={max_num_steps: 4, val_period: 1}", "data={shuffle: false, validation: held-out.jsonl}"]

SIGNALLING = """
import asyncio, os, pathlib, psutil
from rewards import noise

async def custom(answer, row):
    prompt, number, steps = os.environ.get("SIGNAL", "//").split("/")
    if row["prompt"] == prompt and len(list(pathlib.Path("run").glob("rollouts/train_*"))) >= int(steps):
        del os.environ["SIGNAL"]
        psutil.Process().parents()[1].send_signal(int(number))  # The run, beyond the code host's keeper.
        await asyncio.Event().wait()
    return noise(answer, row)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "prompt", "code"),
    [(signal.SIGKILL, "Row 9", -9), (signal.SIGINT, "Row 9", 130), (signal.SIGTERM, "Held out 2", 143)],
    ids=["killed", "interrupted", "terminated in a validation"],
)
def test_a_stopped_run_resumes_as_if_unbroken(project, monkeypatch, number, prompt, code):
    """Failure mode 28."""
    project.use(SIGNALLING)
    overrides = [*FOUR_STEPS, "checkpointing.save_period=2"]
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", f"{prompt}/{number.value}/3")
        patch.setenv("OMP_NUM_THREADS", "1")
        stopped = run_command("train", project.config, *overrides)
    assert stopped.returncode == code and "Traceback" not in stopped.stderr and project.run.column("step") == [1, 2, 3]
    assert project.run.checkpoints()[-1] == ("step_2" if number == signal.SIGKILL else "step_3")
    assert stopped.stdout.count("Stopping, once") == (number != signal.SIGKILL)
    if number == signal.SIGINT:
        assert [line["outcome"] for line in project.run.accounted()[9:]] == ["unused"] * 3

    resumed, whole = project.train(*overrides), project.train(*overrides, "run_dir=whole")
    assert resumed.without_timing() == whole.without_timing() and torch.equal(resumed.weights(4), whole.weights(4))


def jump_clock(monkeypatch, module, condition):
    """For that module, time stands still until the condition holds, and then a day has passed."""
    now = time.monotonic()
    monkeypatch.setattr(
        f"ramet.training.{module}.time",
        SimpleNamespace(monotonic=lambda: time.monotonic() + 86400 if condition() else now),
    )


def test_buffered_and_running_prompts_are_trained_after_a_resume(project, monkeypatch):
    """Failure mode 28: 8 are trained, 2 buffered and 4 in flight when the watchdog stops the run."""
    project.write_rows("train.jsonl", [{"prompt": f"Row {index}", "id": index} for index in range(20)])
    source = """
        import asyncio
        from rewards import noise

        async def custom(answer, row, hang=()):
            with open("asked", "a") as file:
                file.write(".")
            await asyncio.sleep(999 * (row["id"] in hang))
            return noise(answer, row)
    """
    project.use(source)
    asked = project.write("asked", "")
    jump_clock(monkeypatch, "watchdog", lambda: len(asked.read_text()) == 14 * 4)
    grpo = "grpo={max_trajectory_age_steps: 2, num_prompts_per_step: 2, max_num_steps: 99, straggler_factor: null}"
    stalling = ["env.main.args.hang=[8, 9, 10, 12]", "stall_watchdog={timeout_s: 0.5, stall_action: abort}"]
    with pytest.raises(RunError, match=r"Row 8 of train\.jsonl has run for \d+ s: .* 4 of its 4 rollouts being scored"):
        project.train(grpo, "data.shuffle=false", *stalling)
    assert [line["outcome"] for line in project.run.accounted()] == ["trained"] * 8 + ["unused"] * 6

    run = project.train(grpo, "data.shuffle=false", "grpo.max_trajectory_age_steps=1")
    assert sorted((line["row_index"], line["outcome"]) for line in run.accounted()) == [
        (n, "trained") for n in range(20)
    ]


@pytest.mark.slow
def test_the_watchdog_names_what_blocks_the_event_loop(project):
    """Failure mode 24."""
    project.use(
        """
        import pathlib, time

        async def custom(answer, row):
            while "blocked in custom" not in pathlib.Path("run/logs/ramet.log").read_text():
                time.sleep(0.5)
            return len(answer)
        """
    )
    log = project.train("stall_watchdog.timeout_s=0.2").log()
    assert "No progress for" in log and "The event loop is blocked in custom" in log


def test_a_wall_clock_budget_saves_and_stops_and_the_validation_is_made_up(project, monkeypatch):
    settings = [*FOUR_STEPS, "checkpointing={checkpoint_must_save_by: '00:03:00:00', keep_top_k: null}"]
    with monkeypatch.context() as patch:
        jump_clock(patch, "time_limit", (project.run.path / "rollouts/train_000002.jsonl").exists)
        result = ramet.train(project.config, settings, quiet=True)
    assert (result.finished, result.steps, result.model_dir.parent.name) == (False, 2, "step_2")
    assert project.run.column("step", "validation") == [1] and len(project.run.accounted()) == 6
    assert ramet.train(project.config, settings, quiet=True).finished
    saved = json.loads((result.model_dir.parent / "state.json").read_text())
    assert saved["metrics"]["val"]["reward"] == project.run.column("reward", "validation")[1]


@contextmanager
def files_of_at_most(size):
    """Writing then fails as on a full disk: part of the way."""
    limits, cached = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python would keep a file that was cut short.
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sys.dont_write_bytecode = cached


@pytest.mark.parametrize(("size", "message"), [(100_000, "step_2 is whole"), (9_000, "cannot write to")])
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_and_the_records_whole(project, size, message):
    settings = ["grpo.max_num_steps=4", "checkpointing={keep_top_k: 1, save_period: 1}"]
    before = project.train().weights(2)
    with pytest.raises(RunError, match=message), files_of_at_most(size):
        project.train(*settings)
    assert project.run.checkpoints() == ["step_2"] and torch.equal(project.run.weights(2), before)
    assert project.run.without_timing()[0] and not list(project.run.path.glob("rollouts/.*"))
    assert project.train(*settings).without_timing() == project.train(*settings, "run_dir=whole").without_timing()


KILLED_WHILE_SAVING = """
import os, sys
from ramet.commands.app import main

def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith("tmp_step_2/state.json"):
        os.kill(os.getpid(), 9)

sys.addaudithook(watch)
main()
"""


@pytest.mark.slow
def test_a_kill_while_saving_leaves_the_checkpoint_before(project):
    """Failure mode 29."""
    keep = "checkpointing={keep_top_k: 1, save_period: 1, metric_name: null}"
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, "train", project.config, keep], timeout=200)
    assert killed.returncode == -9
    assert project.run.checkpoints() == ["step_1", "tmp_step_2"]
    run = project.train(keep)
    assert run.checkpoints() == ["step_2"] and run.column("step") == [1, 2] and len(run.accounted()) == 6


def test_saved_rollouts_are_rotated_at_their_cap(project):
    run = project.train("grpo.max_num_steps=4", f"max_saved_rollouts_gib={30_000 / 2**30:.12f}")
    files = sorted(run.path.glob("rollouts/*"))
    assert [path.name for path in files] == ["train_000003.jsonl", "train_000004.jsonl"]
    assert sum(path.stat().st_size for path in files) <= 30_000 and run.log().count("oldest are being deleted") == 1


JITTERY = """
import asyncio, os, random, ramet
from rewards import noise

class custom(ramet.Environment):
    async def respond(self, episode):
        await asyncio.sleep(random.random() * float(os.environ["JITTER"]))
        return "Again" if len(episode.messages) < 2 + 2 * (episode.index % 3) else None

    async def score(self, episode):
        await asyncio.sleep(random.random() * float(os.environ["JITTER"]))
        return noise(episode.answer, episode.row)
"""
EXACT = [
    "grpo={max_num_steps: 24, max_num_epochs: null, val_period: 5, use_dynamic_sampling: true}",
    "data.validation=held-out.jsonl",
    "checkpointing.save_period=2",
    # Which lets the sampler's rounding reach the weights.
    "loss_fn.use_importance_sampling_correction=true",
]


def test_the_timing_of_replies_changes_no_bit(project, monkeypatch):
    project.use(JITTERY, "type")
    runs = []
    for jitter in ("0", "0.02"):
        monkeypatch.setenv("JITTER", jitter)
        runs.append(project.train(*EXACT, "grpo.max_num_steps=6", f"run_dir=jitter-{jitter}"))
    assert runs[0].without_timing() == runs[1].without_timing() and torch.equal(runs[0].weights(6), runs[1].weights(6))


@pytest.mark.slow
@pytest.mark.parametrize("kl", [0, pytest.param(0.1, marks=pytest.mark.thorough)])
def test_kills_at_random_points_change_no_bit(project, monkeypatch, kl):
    project.use(JITTERY, "type")
    monkeypatch.setenv("JITTER", "0.02")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    settings, random, kills = [*EXACT, f"loss_fn.reference_policy_kl_penalty={kl}"], Random(kl), 0
    for step in sorted(random.sample(range(1, 20), 4)):
        with subprocess.Popen(command("train", project.config, *settings), stdout=subprocess.DEVNULL) as process:
            assert eventually((project.run.path / "rollouts" / f"train_{step:06d}.jsonl").exists, 200)
            time.sleep(random.random() / 5)
            process.kill()
        kills += process.returncode == -9
        assert all(read_lines(path) is not None for path in project.run.path.glob("**/[!.]*.jsonl"))
    resumed, whole = project.train(*settings), project.train(*settings, "run_dir=whole")
    assert resumed.without_timing() == whole.without_timing() and torch.equal(resumed.weights(24), whole.weights(24))
    assert kills >= 3


def test_a_step_that_fails_before_its_update_saves_the_steps_before_it(project):
    source = """
        def custom(answer, row):
            value = sum(answer.encode()) % 97
            return {"a": value, "b": 1} if row["id"] < 3 else {"a": value, "c": 1}
    """
    project.use(source)
    with pytest.raises(ramet.ConfigError, match=r"no weight for the components \['c'\]"):
        project.train("data.shuffle=false", "grpo.adv_estimator={name: gdpo, reward_weights: {a: 1, b: 1}}")
    assert project.run.checkpoints() == ["step_1"]
    assert [line["outcome"] for line in project.run.accounted()] == ["trained"] * 3 + ["unused"] * 3
