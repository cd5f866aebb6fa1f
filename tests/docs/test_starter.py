"""`ramet init`, and the project that it writes."""

import resource
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ramet
from ramet.commands import init as starter
from ramet.commands.app import app
from support.project import Run

FILES = {"stockroom.py", "config.yaml", "train.jsonl", "validation.jsonl", "test_stockroom.py"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*arguments):
    return CliRunner().invoke(app, ["init", *arguments])


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


def test_it_writes_a_project_and_says_what_comes_next():
    result = init("new/my project")
    assert (result.exit_code, names_in("new/my project")) == (0, FILES)
    assert [shlex.split(line, comments=True) for line in result.stdout.partition("Next:\n")[2].splitlines()] == [
        ["cd", "new/my project"],
        ["pytest"],
        ["ramet", "check", "config.yaml"],
        ["ramet", "train", "config.yaml"],
        ["ramet", "view", "runs"],
    ]


@pytest.mark.slow
def test_the_project_passes_its_own_tests_without_a_model(monkeypatch, capsys):
    init()
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("config.yaml").write_text(Path("config.yaml").read_text().replace("HuggingFaceTB/", "nowhere/"))
    # That plugin collects garbage several times, which takes seconds with torch loaded.
    assert pytest.main(["--import-mode=importlib", "--assert=plain", "-p", "no:unraisableexception"]) == 0
    assert "5 passed" in capsys.readouterr().out


def test_the_project_trains(roomy_model_dir):
    init()
    short = ["policy={device: cpu, generation: {max_new_tokens: 2}}", "grpo={max_num_steps: 1, max_val_samples: 1}"]
    run = Run(ramet.train("config.yaml", [f"policy.model_name={roomy_model_dir}", *short], quiet=True).run_dir)
    assert run.path.parent == Path("runs").resolve()
    assert run.column("num_unscored_rollouts") == [0] and run.column("reward", "validation") == [0, 0]


def test_it_overwrites_nothing_and_then_writes_nothing():
    Path("train.jsonl").write_text("mine")
    result = init()
    assert result.exit_code == 2 and "train.jsonl exists already" in result.stderr
    assert (names_in("."), Path("train.jsonl").read_text()) == ({"train.jsonl"}, "mine")


def test_a_write_that_fails_leaves_no_file_behind():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # The rows are larger, and come after other files.
    try:
        with pytest.raises(ramet.ConfigError, match="cannot write"):
            starter.init(Path("project"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names_in("project") == set()
