"""`ramet check`."""

import re
import subprocess
import sys
import tempfile

import pytest
from typer.testing import CliRunner

from ramet.commands.app import app
from support.engines import script_replies
from support.judging import judge_at


@pytest.fixture
def check(project, monkeypatch):
    monkeypatch.setattr("ramet.commands.app.keep_freed_memory", lambda: None)  # It would change this process.
    (project.path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(project.path / "tmp"))
    return lambda *arguments: CliRunner().invoke(app, ["check", str(project.config), *arguments])


def rows_of(output, name):
    return [re.split(r"  +", line)[1:] for line in output.splitlines() if line.startswith(f"{name}  ")]


def test_every_environment_is_tried_and_the_run_folder_is_left_alone(project, check):
    rows = [{"prompt": f"Row\x1b[2J {n}", "task_source": "good" if n else "flat"} for n in range(40)]
    project.write_rows("train.jsonl", rows)
    rewards = {"good": "noise", "flat": "constant", "idle": "noise"}
    project.configure(env={name: {"reward": f"rewards.py:{reward}"} for name, reward in rewards.items()})
    result = check("grpo.num_prompts_per_step=8")
    assert result.exit_code == 0, result.output
    (planned, flat), (_, good) = rows_of(result.stdout, "flat"), rows_of(result.stdout, "good")
    assert planned == ["1", "0", "-"] and "No row names the environment 'idle'" in result.stdout
    assert flat[:3] == ["0.700", "0 of 17", "0.000"] and good[1] == "17 of 17"
    assert "No reward spread in flat" in result.stdout and "No reward spread in good" not in result.stdout
    assert "token_mult_prob_error is at most 1.0000" in result.stdout and "\x1b" not in result.stdout
    distinct, tokens = (
        int(n.replace(",", "")) for n in re.search(r"Tree +(\S+) of .* (\S+) tokens", result.stdout).groups()
    )
    assert 2 * distinct < tokens
    assert re.search(r"Time +about [\d.]+ s for a step", result.stdout) and re.search(r"Memory +about", result.stdout)
    assert re.search(
        r"Groups +A prompt costs .*% at 64\.\nAdvice +Keep grpo.num_generations_per_prompt at 4", result.stdout
    )
    assert not project.run.path.exists() and not list(project.path.glob("tmp/ramet-check-*"))


def test_the_expected_time_is_for_a_whole_step_and_waiting_does_not_add_up(project, check, monkeypatch):
    monkeypatch.setattr("ramet.training.dry_run._SECONDS", 0.0)
    project.use("import asyncio\nasync def custom(answer, row):\n  await asyncio.sleep(0.5)\n  return 0")
    output = check("grpo={num_prompts_per_step: 200, max_num_epochs: null}").stdout
    assert "Tried 2 prompts" in output and "but 2 are too few to tell" in output
    assert 0.5 <= float(re.search(r"([\d.]+) waiting", output)[1]) < 25
    assert "Steps with a signal will take longer" in output and "the optimiser will add" in output


def test_a_failing_judge_and_a_wrong_sampler_are_reported(project, check, endpoint, monkeypatch):
    script_replies(monkeypatch, ["a", "b", "c", "d"])
    endpoint.script = lambda request: "Hm" if "\\nd\\n" in str(request) else "<answer>3</answer>"
    project.configure(env={"main": {}}, judges={"panel": judge_at(endpoint, max_retries=0)})
    output = check().stdout
    failed, comparisons = map(int, rows_of(output, "main")[1][-1].split(" of "))
    assert comparisons == 2 * failed
    assert all(words in output for words in ("often fails", "position bias", "Sampler and learner disagree"))


def test_an_environment_that_scores_nothing_fails_the_check_and_leaves_its_log(project, check):
    project.use("def custom(answer, row):\n  return row['missing']")
    result = check()
    assert result.exit_code == 1 and "prompts of main could be trained on" in result.stderr
    (log,) = project.path.glob("tmp/ramet-check-*/logs/ramet.log")
    assert str(log.parent) in result.stdout and "KeyError" in log.read_text()


def test_a_sampler_with_weights_of_its_own_is_checked_too(check):
    result = check("grpo.max_trajectory_age_steps=2")
    assert result.exit_code == 0 and "token_mult_prob_error is at most 1.0000" in result.stdout


@pytest.mark.parametrize(
    ("reward", "dynamic", "cause"),
    [("1", True, "dynamic sampling could not fill"), ("None if row['id'] % 6 else len(answer)", False, "ends a run")],
)
def test_what_would_end_the_run_fails_the_check(project, check, reward, dynamic, cause):
    project.use(f"def custom(answer, row):\n  return {reward}")
    result = check(f"grpo.use_dynamic_sampling={dynamic}")
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize(("change", "cause"), [("sed=1", "did you mean seed?"), ("seed=1", "cannot resume")])
def test_what_train_would_refuse_exits_with_2(project, check, change, cause):
    project.train()
    result = check("--static", change)
    assert result.exit_code == 2 and cause in result.stderr


def test_static_imports_no_torch_and_sees_a_checkpoint(project):
    project.train()
    arguments = [sys.executable, "-X", "importtime", "-m", "ramet", "check", "config.yaml", "--static"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "2 steps of 3 prompts" in result.stdout and f"resume from {project.run.path}" in result.stdout
    assert not {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()} & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("kind", "prompt", "words"),
    [
        ("math", 'Give the result after "####".', "ask for the answer after '####', but its grader finds one only in"),
        ("math", "Put it in <answer></answer> tags, and do not use \\boxed{}.", "ask for the answer in <answer> tags"),
        ("math", "What is 1 + 1?", "ask for no form of answer"),
        ("mcqa", "End with 'Answer: X'.", "ask for the answer after 'Answer:'"),
        ("translation", "Translate, inside \\boxed{}.", "only with nothing around it"),
        ("math", "#### Task\nPut it in \\boxed{}.", None),
        ("string_match", "End with 'Final answer: X'.", None),
        ("translation", "Translate, and never use a code block.", None),
    ],
)
def test_prompts_that_ask_for_a_form_that_the_grader_never_finds(project, check, kind, prompt, words):
    row = {"prompt": prompt, "expected_answer": "A", "options": {"A": "2"}, "translation": "Zwei"}
    project.write_rows("train.jsonl", [row] * 6)
    project.configure(env={"main": {"type": kind}})
    output = " ".join(check("--static").stdout.split())
    assert (words or "every row are sound") in output
    assert ("6 of 6 sampled prompts of main" in output) == bool(words) != ("sound" in output)


def test_the_form_is_checked_for_a_grader_in_its_own_process(project, check):
    project.write_rows("train.jsonl", [{"prompt": 'Give the result after "####".', "expected_answer": "1"}] * 6)
    project.configure(env={"main": {"type": "math", "server": True}})
    assert "but its grader finds one only" in " ".join(check("--static").stdout.split())


@pytest.mark.parametrize(("reply", "said"), [("A", True), ("\\boxed{B}", False)])
def test_a_grader_that_finds_no_answer_in_any_reply_is_named(project, check, monkeypatch, reply, said):
    monkeypatch.setattr("ramet.training.dry_run._SECONDS", 0.0)
    script_replies(monkeypatch, [reply] * 4)
    project.write_rows("train.jsonl", [{"prompt": "?", "expected_answer": "A", "options": {"A": "1", "B": "2"}}] * 6)
    project.configure(env={"main": {"type": "mcqa"}})
    result = check("policy.generation.max_new_tokens=16")
    assert result.exit_code == 0 and ("The grader of main found no answer" in result.stdout) == said


def test_an_outage_fails_the_check_and_is_not_waited_out(project, check, monkeypatch):
    monkeypatch.setattr("ramet.training.dry_run._SECONDS", 0.0)
    project.use("def custom(answer, row):\n  raise ConnectionRefusedError")
    result = check("rollout_failure.backoff_base_s=0")
    assert result.exit_code == 1 and "prompts of main could be trained on" in result.stderr
    assert "Paused by an outage" not in result.stdout
