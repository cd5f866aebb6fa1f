"""`ramet eval` on all of a run's checkpoints."""

import shutil
import weakref

import pytest
from typer.testing import CliRunner

import ramet
from ramet import ConfigError
from ramet.commands.app import app
from ramet.engines.local import build
from support.project import Run, read_lines

EVERY_STEP = ["checkpointing={save_period: 1, keep_top_k: null}", "policy.optimizer.lr=0.05"]
ALL = ["eval.checkpoints=run", "run_dir=scores"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def answers_at(run, step):
    return [line["answer"] for line in read_lines(run.path / f"rollouts/validation_{step:06d}.jsonl")]


@pytest.fixture
def loaded(monkeypatch):
    """The checkpoints that are loaded for sampling, each only once the one before has left the memory."""
    names, parameters, load = [], [], build.load_policy

    def watched(settings, name, **options):
        assert not any(each() is not None for each in parameters)
        policy = load(settings, name, **options)
        names.append(name.split("/")[-2])
        parameters.extend(map(weakref.ref, policy.network.module.parameters()))
        return policy

    monkeypatch.setattr(build, "load_policy", watched)
    return names


@pytest.mark.parametrize(
    "settings", [[], pytest.param(["policy.lora={dim: 2}"], marks=pytest.mark.slow)], ids=["full", "lora"]
)
@pytest.mark.slow
def test_each_step_scores_as_its_model_does_alone_and_the_run_is_untouched(project, loaded, settings):
    trained = project.train(*EVERY_STEP, *settings)
    before = files_in(trained.path)
    result = CliRunner().invoke(app, ["eval", str(trained.path), "eval.num_repeats=2"])
    assert result.exit_code == 0, result.output
    assert loaded == ["step_1", "step_2"] and files_in(trained.path) == before

    scores = Run(project.path / "run-eval")
    heading, *rows = map(str.split, result.output.splitlines()[-3:])
    assert heading[:3] == ["step", "reward", "pass@2"]
    assert [row[:2] for row in rows] == [[str(m["step"]), f"{m['reward']:.4g}"] for m in scores.metrics("validation")]
    alone = project.evaluate("policy.model_name=run/checkpoints/step_1/model", "run_dir=alone", "eval.num_repeats=2")
    assert answers_at(alone, 0) == answers_at(scores, 1) != answers_at(scores, 2)


@pytest.mark.slow
def test_an_interrupted_evaluation_goes_on_and_later_adds_new_checkpoints(project, loaded):
    project.train(*EVERY_STEP)
    scores = Run(ramet.evaluate(project.run.path, quiet=True).run_dir)
    whole = scores.column("reward", "validation"), answers_at(scores, 2)
    for name, kept in (("metrics.jsonl", 1), ("rollouts/validation_000002.jsonl", 5)):
        lines = (scores.path / name).read_text().splitlines(keepends=True)
        (scores.path / name).write_text("".join(lines[:kept]) + lines[kept][:20])
    ramet.evaluate(project.run.path, quiet=True)
    assert "Resuming: 5 of 12 prompts are done." in scores.log() and loaded == ["step_1", "step_2", "step_2"]
    assert (scores.column("reward", "validation"), answers_at(scores, 2)) == whole

    project.train(*EVERY_STEP, "grpo.max_num_steps=3")
    shutil.rmtree(project.run.path / "checkpoints/step_1")
    assert ramet.evaluate(project.run.path, quiet=True).steps == 3
    assert loaded[3:] == ["step_3"] and scores.column("step", "validation") == [1, 2, 3]

    ramet.evaluate(project.run.path, "eval.limit=2", quiet=True)
    assert scores.column("num_prompts", "validation") == [2, 2] and (scores.path / "previous/1/metrics.jsonl").exists()


def test_a_run_folder_without_checkpoints_is_refused(project):
    trained = project.train("checkpointing.enabled=false")
    with pytest.raises(ConfigError, match="not the folder of a run with checkpoints"):
        ramet.evaluate(trained.path, quiet=True)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_the_others_are_scored(project):
    project.train(*EVERY_STEP)
    (project.run.path / "checkpoints/step_1/model/model.safetensors").write_bytes(b"")
    scores = project.evaluate(*ALL)
    assert scores.column("step", "validation") == [2] and "step_1 is left out, as it is damaged" in scores.log()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("eval.checkpoints=nowhere", "nowhere is not the folder of a run with checkpoints"),
        ("eval.baseline=run", "eval.baseline: has no effect with checkpoints"),
        ("policy={device: auto, generation: {backend: openai, base_url: 'http://127.0.0.1:1/v1'}}", "holds one model"),
    ],
)
def test_what_cannot_work_is_refused(project, override, message):
    with pytest.raises(ConfigError, match=message):
        project.evaluate(*ALL, override)
