"""The `ramet` command, in a process of its own."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from rich.text import Text

from ramet.report.text import sparkline
from ramet.runtime.terminal import printable
from support.project import command, run_command

VALIDATED = ["data.validation=held-out.jsonl", "grpo={val_at_start: true, val_at_end: true}"]


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command(*arguments), stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        chunks = []
        with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:  # Linux ends a terminal with an error.
            while chunk := terminal.read(65536):
                chunks.append(chunk)
    return b"".join(chunks).decode()


@pytest.mark.slow
def test_train_export_and_eval(project, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")  # Which the answers of a random model are not.
    trained = run_command("train", project.config, *VALIDATED)
    assert (trained.returncode, trained.stderr) == (0, "")
    assert "step 2/2  reward" in trained.stdout and "\x1b" not in trained.stdout
    assert "before:" in trained.stdout and "after:" in trained.stdout
    assert trained.stdout.endswith(f"The model is saved in {project.run.path}/checkpoints/step_2/model\n")

    wrote, reason = run_command("export", "run", "--output", "model").stdout.splitlines()
    assert wrote == "Wrote step 2 to model in float32." and reason.startswith("It has the best val:reward")
    evaluated = run_command("eval", project.config, *VALIDATED, "run_dir=evaluation", "policy.model_name=model")
    assert f"reward {project.run.column('reward', 'validation')[-1]:.3f}" in evaluated.stdout


@pytest.mark.slow
def test_a_terminal_gets_a_live_panel_that_data_cannot_restyle(project):
    project.write_rows("train.jsonl", [{"prompt": "[bold]Hi\x1b]0;title\x07"}] * 6)
    project.use("import time\ndef custom(answer, row):\n  time.sleep(0.7)\n  return len(answer.encode())")
    output = on_a_terminal("train", project.config)
    shown = Text.from_ansi(output.replace("\r", "\n")).plain
    assert all(part in shown for part in ("progress", "1/2", " left", "reward", "answer", r"[bold]Hi\x1b]0;title"))
    assert "\x1b]0;" not in output and "step 2/2" in project.run.log()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["train", "config.yaml", "sed=1", "grpo.max_steps=2"], 2, "error: 2 problems:"),
        (["train", "quickstrat"], 2, "no such recipe (there is effort, gpt-oss-20b, judge"),
        (["export", "nowhere", "-o", "out"], 2, "nowhere is not a run folder"),
        (["train", "config.yaml", "policy.max_total_sequence_length=5"], 1, "failed or were skipped"),
    ],
)
@pytest.mark.slow
def test_an_error_is_a_message_and_an_exit_code(project, arguments, code, message):
    result = run_command(*arguments)
    assert result.returncode == code and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "arguments", [["-c", "import ramet"], ["-m", "ramet", "--help"], ["-m", "ramet", "train", "x"]]
)
def test_torch_is_not_imported_before_it_is_needed(arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "ramet.records" in imported and not imported & {"torch", "transformers", "ray"}


def test_an_answer_that_a_library_logs_is_shown_as_text(project, endpoint):
    endpoint.script = lambda _: "\x1b]0;title\x07"
    project.ask(endpoint)
    project.use("import logging\ndef custom(answer, row):\n  logging.getLogger('grader').warning(answer)\n  return 0")
    result = run_command("eval", project.config)
    assert r"\x1b]0;title" in result.stderr and "\x1b" not in result.stdout + result.stderr


def test_text_for_the_terminal():
    assert printable("a\x1b[2J\rb\nü") == "a\\x1b[2J\\rb\nü"
    assert (sparkline([0, 0, 0.3, 0.3, 0.7, 0.7], 3), sparkline([1, 1], 9)) == ("▁▄█", "▄▄")
