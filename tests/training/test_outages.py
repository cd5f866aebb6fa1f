"""An outage pauses a run and costs it nothing. A row that always fails costs it that row."""

import signal
import subprocess
import time

import pytest
import torch

import ramet
from ramet import RunError
from support.endpoint import last_text
from support.engines import script_replies
from support.judging import judge_at, prefers_longer
from support.project import command, eventually

pytestmark = pytest.mark.slow

CLIENT = """
import json, urllib.request
from rewards import noise

def ask(text):
    body = json.dumps({"model": "grader", "messages": [{"content": text}]}).encode()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(URL, body).close()

def custom(answer, row):
    ask(row["prompt"])
    return noise(answer, row)

def look_up(key: str) -> str:
    "Asks a server."
    ask(key)
    return "found"

class Judge:
    async def compare(self, conversation, responses, principle, reference):
        ask("Which?")
        return [len(each.answer) for each in responses], {}
"""
DOWN = 503, "Back soon"
POLICY = {"works": lambda _: "Hello", "reply": (200, "Back soon")}
"""An unreadable reply, as a 503 would first meet the waits of the endpoint's own client."""
ALL_ROWS = ["data.shuffle=false", "grpo.max_num_steps=4"]
PATIENT, IMPATIENT = "rollout_failure.max_outage_s=600", "rollout_failure.max_outage_s=0"


@pytest.fixture
def graded(project, endpoint):
    """Its reward needs the endpoint."""
    project.use(f"URL = {endpoint.url!r}" + CLIENT)
    return project


def outage(project, begins, *, works=lambda request: "Fine", reply=DOWN, lasts=0.1):
    """A script that fails from the first request that `begins`, until `lasts` seconds after the run has paused."""
    times = {}

    def script(request):
        if begins(request):
            times.setdefault("began", time.monotonic())
        if times and "paused" not in times and "Paused by an outage" in project.run.log():
            times["paused"] = time.monotonic()
        is_over = "paused" in times and time.monotonic() > times["paused"] + lasts
        return reply if times and not is_over else works(request)

    return script


def at(text):
    return lambda request: last_text(request) == text


def endings(run):
    return sorted((line["row_index"], line["outcome"]) for line in run.accounted())


def answers(run, split="train"):
    return sorted((line["group_id"], line["index"], line["answer"], line["reward"]) for line in run.rollouts(split))


@pytest.mark.parametrize(("lag", "row"), [(0, 0), (0, 4), (0, 11), (2, 4)])
def test_an_outage_uses_up_no_row_and_no_step(graded, endpoint, lag, row):
    endpoint.script = outage(graded, at(f"Row {row}"))
    run = graded.train(*ALL_ROWS, PATIENT, f"grpo.max_trajectory_age_steps={lag}")
    assert endings(run) == [(index, "trained") for index in range(12)]
    assert run.column("num_unscored_rollouts") == [0] * 4 and "'main' works again" in run.log()
    if not lag:
        assert answers(run) == answers(graded.train(*ALL_ROWS, "run_dir=unbroken"))


@pytest.mark.parametrize("lag", [0, 2])
def test_a_long_outage_saves_and_stops_and_its_rows_are_trained_after_a_resume(graded, endpoint, lag):
    settings = [*ALL_ROWS, f"grpo.max_trajectory_age_steps={lag}"]
    endpoint.script = outage(graded, at("Row 9"), lasts=999)
    with pytest.raises(RunError, match=r"outage in the environment 'main' has lasted.*HTTP Error 503"):
        graded.train(*settings, "rollout_failure.max_outage_s=0.1")
    assert {outcome for _, outcome in endings(graded.run)} == {"trained", "unused"} and graded.run.checkpoints()

    endpoint.script = lambda request: "Fine"
    resumed = graded.train(*settings)
    assert endings(resumed) == [(index, "trained") for index in range(12)]
    if not lag:
        assert torch.equal(resumed.weights(4), graded.train(*settings, "run_dir=unbroken").weights(4))


@pytest.mark.parametrize(("lag", "size"), [(0, 1), (0, 3), (2, 3)])
def test_a_row_that_always_fails_is_given_up_without_a_pause(graded, endpoint, lag, size):
    endpoint.script = lambda request: DOWN if last_text(request) == "Row 0" else "Fine"
    run = graded.train(*ALL_ROWS, IMPATIENT, f"grpo={{max_trajectory_age_steps: {lag}, num_prompts_per_step: {size}}}")
    assert endings(run) == [(0, "failed"), *((index, "trained") for index in range(1, 4 * size))]
    assert "Paused" not in run.log()
    if not lag:
        assert list(map(last_text, endpoint.requests)).count("Row 0") == 4 * 5
        assert run.metrics()[0]["num_infrastructure_retries"] == 4


def test_a_seed_decides_a_run_with_rows_that_always_fail(graded, endpoint):
    """The two use up their retries far apart, or together."""
    runs = []
    for slow in ("Row 0", "Row 2"):

        def script(request, slow=slow):
            time.sleep(0.15 * (last_text(request) == slow))
            return DOWN if last_text(request) in ("Row 0", "Row 1") else "Fine"

        endpoint.script = script
        runs.append(graded.train("data.shuffle=false", f"run_dir={slow}"))
    assert runs[0].without_timing() == runs[1].without_timing() and runs[0].outcomes().count("failed") == 2


@pytest.mark.parametrize(
    "calls_tool",
    [lambda request: request["seed"] % 4 == 0, lambda request: int(last_text(request).split()[1]) in (3, 17)],
    ids=["some rollouts", "two rows"],
)
def test_what_does_without_the_tool_hides_no_outage_of_it(graded, endpoint, calls_tool):
    tool = outage(graded, at("key"))
    call = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": '{"key": "key"}'}}

    def script(request):
        if request["model"] == "grader":
            return tool(request)
        is_call = len(request["messages"]) == 1 and calls_tool(request)
        return {"role": "assistant", "content": "", "tool_calls": [call]} if is_call else "Done"

    endpoint.script = script
    graded.ask(endpoint)
    graded.write_rows("train.jsonl", [{"prompt": f"Row {index}"} for index in range(24)])
    graded.configure(env={"main": {"reward": "rewards.py:noise", "tools": ["custom.py:look_up"]}})
    (metrics,) = graded.evaluate(PATIENT, "eval.num_repeats=4").metrics("validation")
    assert metrics["num_unscored_rollouts"] == 0 and 0 < metrics["tool_calls_per_sample"] < 0.5


@pytest.mark.parametrize("kind", ["pairwise", "custom.py:Judge"])
def test_a_judges_outage_is_waited_for(graded, endpoint, monkeypatch, kind):
    script_replies(monkeypatch, ["a", "bb", "a", "ccc"])
    is_own = kind != "pairwise"
    graded.configure(env={"main": {}}, judges={"panel": {"type": kind} if is_own else judge_at(endpoint)})
    endpoint.script = outage(graded, lambda _: True, works=(lambda _: "Fine") if is_own else prefers_longer)
    assert graded.train(PATIENT).outcomes() == ["trained"] * 6


def test_groups_of_equal_answers_hide_no_outage_of_the_judge(project, endpoint):
    judge = outage(project, lambda _: True, works=prefers_longer, reply=(200, "Back soon"))

    def script(request):
        if request["model"] == "judge":
            return judge(request)
        return "Other" if last_text(request) in ("Row 3", "Row 7") else "Same"

    endpoint.script = script
    project.ask(endpoint)
    project.write_rows("train.jsonl", [{"prompt": f"Row {index}", "reference_answer": "Same"} for index in range(12)])
    project.configure(env={"main": {}}, judges={"panel": judge_at(endpoint)})
    assert project.evaluate(PATIENT).column("num_unscored_rollouts", "validation") == [0]


def test_a_validation_waits_and_one_that_is_given_up_is_made_up_after_a_resume(graded, endpoint):
    settings = ["data.validation=held-out.jsonl", "grpo={val_period: 1, val_num_generations_per_prompt: 2}"]
    unbroken = graded.train(*settings, "run_dir=unbroken")
    endpoint.script = outage(graded, at("Held out 2"), lasts=999)
    with pytest.raises(RunError, match="outage"):
        graded.train(*settings, IMPATIENT)
    assert graded.run.checkpoints() == ["step_1"] and not graded.run.metrics("validation")

    graded.write("run/logs/ramet.log", "")
    endpoint.script = outage(graded, at("Held out 2"))
    run = graded.train(*settings, PATIENT)
    assert answers(run, "validation") == answers(unbroken, "validation") and "works again" in run.log()


def test_an_evaluation_waits_for_its_endpoint_and_keeps_what_it_has_if_it_stops(project, endpoint):
    project.ask(endpoint)
    settings = ["eval.concurrency=2", "rollout_failure.max_infra_attempts_per_prompt=1"]
    unbroken = project.evaluate(*settings, "run_dir=unbroken")
    endpoint.script = outage(project, at("Row 6"), lasts=999, **POLICY)
    with pytest.raises(RunError, match=r"outage.*Back soon"):
        project.evaluate(*settings, IMPATIENT)
    assert not (project.run.path / "metrics.jsonl").exists()

    project.write("run/logs/ramet.log", "")
    endpoint.script = outage(project, at("Row 9"), **POLICY)
    run = project.evaluate(*settings, PATIENT)
    assert answers(run, "validation") == answers(unbroken, "validation")
    assert "of 12 prompts are done" in run.log() and "works again" in run.log()


def test_reference_answers_are_waited_for(project, endpoint):
    project.ask(endpoint)
    project.configure(env={"main": {}}, judges={"panel": judge_at(endpoint)})
    endpoint.script = outage(project, lambda _: True, **POLICY)
    run = project.evaluate(PATIENT, "eval.limit=2", "rollout_failure.max_infra_attempts_per_prompt=1")
    assert [line["opponent"] for line in run.rollouts("validation")] == ["Hello"] * 2


def test_the_time_limit_ends_a_pause_and_the_watchdog_does_not(graded, endpoint):
    graded.train("data.shuffle=false", "grpo.max_num_steps=1")
    endpoint.script = lambda request: DOWN
    limits = [
        "checkpointing.checkpoint_must_save_by='00:00:04'",
        "stall_watchdog={timeout_s: 1.5, stall_action: abort}",
    ]
    result = ramet.train(graded.config, [*ALL_ROWS, PATIENT, "rollout_failure.max_backoff_s=0.2", *limits], quiet=True)
    assert (result.finished, result.steps) == (False, 1) and graded.run.outcomes()[3:] == ["unused"] * 3


def test_a_signal_ends_a_pause_at_once(graded, endpoint):
    endpoint.script = outage(graded, at("Row 4"), lasts=999)
    waits = "rollout_failure={max_infra_attempts_per_prompt: 1, backoff_base_s: 3}"
    log = graded.write("run/logs/ramet.log", "")
    with subprocess.Popen(command("train", graded.config, *ALL_ROWS, PATIENT, waits), stdout=subprocess.DEVNULL) as run:
        has_paused = eventually(lambda: "Paused by" in log.read_text(), 120)
        run.send_signal(signal.SIGTERM)
        assert has_paused and eventually(lambda: "the ledger adds up" in log.read_text(), 4)
    assert run.returncode == 143 and graded.run.checkpoints() == ["step_1"]
    assert graded.run.outcomes() == ["trained"] * 3 + ["unused"] * 3
