"""No ordinary command destroys a file, or leaves half of one."""

import asyncio
import os
import pty
import resource
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
import yaml
from typer.testing import CliRunner

import ramet
from ramet import ConfigError
from ramet.commands.app import app
from ramet.runtime.coroutines import until_terminated
from support.project import Run, command, eventually, read_lines

pytestmark = pytest.mark.slow

EVERY_STEP = "checkpointing={save_period: 1, keep_top_k: null}"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".log"}


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_run_folders_config_means_that_folder(project):
    run = project.train("checkpointing={save_period: 1, keep_top_k: 1}")
    project.write("run/wandb/id", "the original's")
    before, fork = contents(run.path), Run(shutil.copytree(run.path, project.path / "fork"))
    ramet.train(fork.path / "config.yaml", ["grpo.max_num_steps=3"], quiet=True)
    assert not (fork.path / "wandb/id").exists()
    assert contents(run.path) == before and fork.column("step") == [1, 2, 3] and fork.checkpoints() == ["step_3"]

    saved = yaml.safe_load((run.path / "config.yaml").read_text()) | {"run_dir": "../elsewhere"}
    copy = project.write("mine/config.yaml", yaml.safe_dump(saved))
    project.write("mine/checkpoints/notes.txt", "A folder of this name makes no run folder.")
    assert ramet.train(copy, quiet=True).run_dir == project.path / "elsewhere"


@pytest.mark.parametrize("ending", ["grpo.max_num_steps=2", "grpo.max_num_steps=9"], ids=["steps", "data"])
def test_a_finished_run_stays_as_it_is(project, ending):
    first = ramet.train(project.config, [ending, "data.validation=held-out.jsonl"], quiet=True)
    before = contents(first.run_dir)
    again = ramet.train(
        project.config, [ending, "data.validation=held-out.jsonl", "policy.optimizer.lr=0.5"], quiet=True
    )
    assert contents(first.run_dir) == before and again == first and "stays as it is" in project.run.log()


def test_a_resume_keeps_which_steps_had_which_settings(project):
    def rates():
        setups = read_lines(project.run.path / "setups.jsonl")
        return [(line["first_step"], line["config"]["policy"]["optimizer"]["lr"]) for line in setups]

    project.train(EVERY_STEP)
    project.train(EVERY_STEP, "grpo.max_num_steps=3", "policy.optimizer.lr=0.5")
    assert rates() == [(0, 0.001), (3, 0.5)]
    shutil.rmtree(project.run.path / "checkpoints/step_3")
    project.train(EVERY_STEP, "grpo.max_num_steps=3", "policy.optimizer.lr=0.25")
    assert rates() == [(0, 0.001), (3, 0.25)] and project.run.column("lr") == [0.001, 0.001, 0.25]


def test_a_run_whose_setups_are_lost_is_still_a_run(project):
    (project.train().path / "setups.jsonl").write_text("")
    assert ramet.export(project.run.path, "model") == 2


def test_an_output_is_replaced_only_when_asked_to_and_only_by_a_whole_one(project):
    run, kept = project.train(), project.write("kept.jsonl", "mine")
    rescore = "rescore", project.config, "--rollouts", run.path / "rollouts/train_000001.jsonl", "--output", kept
    evaluate = "eval", project.config, "run_dir=eval", f"eval.gym_output={kept}"
    for arguments, force in (
        (rescore, "--force"),
        (("view", run.path, "--export", kept), "--force"),
        (evaluate, "eval.overwrite=true"),
    ):
        kept.write_text("mine")
        refused = invoke(*arguments)
        assert refused.exit_code == 2 and f"replace it with {force}" in refused.output and kept.read_text() == "mine"
        assert invoke(*arguments, force).exit_code == 0 and kept.stat().st_size > 1000

    kept.write_text("mine")
    project.use("def custom(answer, row):\n    return None\n")
    assert invoke(*rescore, "--force").exit_code == 1 and kept.read_text() == "mine"
    kept.unlink()
    assert "kept_failures.jsonl exists already" in invoke(*evaluate).output


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_gives_a_message_in_every_command(project):
    run, kept = project.train(), project.write("kept", "mine")
    project.write_rows("many.jsonl", [{"prompt": "Row " * 99}] * 99)
    project.write("recipe.yaml", yaml.safe_dump({"policy": {"model_name": "m" * 3000}}))
    before = set(project.path.iterdir())
    for size, *arguments in (
        (
            2000,
            "rescore",
            project.config,
            "--rollouts",
            run.path / "rollouts/train_000001.jsonl",
            "-o",
            kept,
            "--force",
        ),
        (2000, "view", run.path, "--export", kept, "--force"),
        (9000, "export", run.path, "--output", "model"),
        (2000, "convert", "recipe.yaml", "--output", "converted.yaml"),
        (2000, "check", project.config, "--static", "data.train=many.jsonl"),
        (2000, "eval", project.config, "run_dir=run/eval"),
        (2000, "train", project.config, "run_dir=run/other"),
        (500, "init", "run/starter"),
    ):
        with files_of_at_most(size):
            result = invoke(*arguments)
        assert isinstance(result.exception, SystemExit) and "File too large" in result.output, arguments
        assert kept.read_text() == "mine" and set(project.path.iterdir()) == before, arguments


def test_at_the_time_limit_the_command_that_goes_on_is_printed(project):
    project.use(
        "import time\ndef custom(answer, row):\n    time.sleep(row['id'] > 2 and 30)\n    return len(set(answer))"
    )
    project.configure(run_dir=None)
    overrides = ["data.shuffle=false", "checkpointing.checkpoint_must_save_by='00:00:12'"]
    result = ramet.train(project.config, overrides, quiet=True)
    assert not result.finished
    _, *printed = shlex.split(Run(result.run_dir).log().partition("To go on from here: ")[2].splitlines()[0])
    assert printed[:4] == ["train", str(project.config), *overrides]
    project.use("def custom(answer, row):\n    return len(set(answer))")
    assert invoke(*printed, "checkpointing.checkpoint_must_save_by=null").exit_code == 0
    assert Run(result.run_dir).column("step") == [1, 2] and len(list(project.path.glob("runs/*"))) == 1


@pytest.mark.parametrize("name", ["start", "./start"])
@pytest.mark.parametrize("fate", ["deleted", "emptied", "moved"])
def test_a_run_resumes_without_the_model_that_it_started_from(project, model_dir, name, fate):
    start = shutil.copytree(model_dir, project.path / "start")
    project.train(f"policy.model_name={name}")
    if fate == "emptied":
        (start / "model.safetensors").unlink()
    else:
        start.rename(project.path / "moved")
    run = project.train(f"policy.model_name={'moved' if fate == 'moved' else name}", "grpo.max_num_steps=3")
    assert run.column("step") == [1, 2, 3] and ramet.export(run.path, "model") == 3


@pytest.mark.parametrize("need", ["loss_fn.reference_policy_kl_penalty=0.1", "policy.lora={dim: 2}"])
def test_a_run_that_needs_its_start_follows_it_to_its_new_place(project, model_dir, need):
    start = shutil.copytree(model_dir, project.path / "start")
    project.train("policy.model_name=start", need)
    start.rename(project.path / "moved")
    with pytest.raises(ConfigError, match="Name its new place"):
        project.train("policy.model_name=start", need, "grpo.max_num_steps=3")
    assert project.train("policy.model_name=moved", need, "grpo.max_num_steps=3").column("step") == [1, 2, 3]


def test_the_records_after_a_checkpoint_that_is_gone_are_kept_aside(project):
    run = project.train(EVERY_STEP, "grpo.max_num_steps=3")
    before = run.metrics(), run.ledger(), run.rollouts()[12:]
    for step in (2, 3):
        shutil.rmtree(run.path / f"checkpoints/step_{step}")
    aside = Run(project.train(EVERY_STEP).path / "previous" / "1")
    assert run.column("step") == [1, 2] and (aside.metrics(), aside.ledger(), aside.rollouts()) == before


def zeroed(path):
    content = path.read_bytes()
    path.write_bytes(content[:-64] + bytes(64))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model/model.safetensors", zeroed),
        ("optimizer.safetensors", zeroed),
        ("model/chat_template.jinja", os.unlink),
        ("state.json", zeroed),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, name, damage):
    run = project.train(EVERY_STEP)
    weights = run.weights(2)
    damage(run.path / "checkpoints/step_2" / name)
    if name.startswith("model"):
        with pytest.raises(ConfigError, match=f"step_2 is damaged: {name}"):
            ramet.export(run.path, "model")
    project.train(EVERY_STEP)
    assert torch.equal(run.weights(2), weights) and run.checkpoints() == ["damaged_1_step_2", "step_1", "step_2"]
    assert "step_2 is damaged" in run.log() and "Step 1 takes its place" in run.log()


def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_again(project):
    zeroed(project.train().path / "checkpoints/step_2/model/model.safetensors")
    before = contents(project.run.path)
    with pytest.raises(ConfigError, match="no checkpoint is whole"):
        project.train("grpo.max_num_steps=3")
    assert contents(project.run.path) == before


WAITING = """
import asyncio, pathlib, ramet

class Custom(ramet.Environment):
    async def score(self, episode):
        if episode.row["id"] > 2:
            pathlib.Path("waiting").touch()
            await asyncio.Event().wait()
        return len(set(episode.answer))

    async def release(self, episode):
        pathlib.Path(f"released-{episode.row['id']}").touch()
"""


@pytest.mark.parametrize(("name", "number"), [("train", signal.SIGHUP), ("eval", signal.SIGTERM)])
def test_a_signal_saves_and_releases_also_without_a_terminal(project, name, number):
    project.use(WAITING, "type", "Custom")
    ours, theirs = pty.openpty()
    arguments = command(name, project.config, "data.shuffle=false")
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs) as process:
        os.set_blocking(ours, False)
        assert eventually(lambda: drained(ours) and (project.path / "waiting").exists(), 90)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        if number == signal.SIGHUP:
            os.close(ours)
        assert eventually(lambda: drained(ours) and process.poll() is not None, 30)
    assert process.returncode == 128 + number and (project.path / "released-3").exists()
    assert not psutil.wait_procs(children, 5)[1] and project.run.checkpoints() == ["step_1"] * (name == "train")


def drained(terminal):
    with suppress(OSError):
        os.read(terminal, 1 << 16)
    return True


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("1e300", "which is beyond"),
        ("10**400", "the reward is 1000"),
        ("{'a': 1e300, 'b': -1e300}", "which is beyond"),
        ("ramet.Score(1, details=cycle)", "the details contain themselves"),
        ("ramet.Score(1, metrics={'size': 10**400})", "not a number"),
    ],
)
def test_a_score_that_cannot_be_saved_costs_only_its_rollout(project, result, reason):
    project.use(
        f"""
        import ramet
        cycle = {{}}
        cycle["all"] = [cycle]
        class Custom(ramet.Environment):
            def score(self, episode):
                return {result} if episode.index == 0 else episode.index
        """,
        "type",
        "Custom",
    )
    run = project.train()
    assert run.outcomes() == ["trained"] * 6 and run.column("reward") == [2, 2]
    assert all(reason in line["error"] for line in run.rollouts() if line["index"] == 0)


def test_a_large_row_is_saved_once_for_its_group(project):
    project.use("def custom(answer, row):\n    return len(set(answer)) + len(row['tests'])")
    project.write_rows("train.jsonl", [{"prompt": "Solve it", "tests": "x" * (9000 + n)} for n in range(6)])
    path = project.train().path / "rollouts/train_000001.jsonl"
    assert ["row" in line for line in read_lines(path)] == [True, False, False, False] * 3
    assert all(line["reward"] == line["previous_reward"] for line in project.rescore(path))
    with pytest.raises(ConfigError, match="line 1: its row is saved in the first line of its group"):
        project.rescore(project.write_rows("some.jsonl", read_lines(path)[1:]))
    evaluation = project.evaluate("run_dir=eval", "eval.num_repeats=2")
    assert project.evaluate("run_dir=again", f"eval.baseline={evaluation.path}").metrics("validation")


def test_a_signal_to_a_fork_does_not_stop_the_run():
    async def end_a_fork():
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            os.write(writing, b".")
            time.sleep(2)
            os._exit(0)
        os.read(reading, 1)
        os.kill(pid, signal.SIGTERM)
        await asyncio.sleep(0.1)
        for descriptor in (reading, writing):
            os.close(descriptor)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert asyncio.run(until_terminated(end_a_fork())) == -signal.SIGTERM
