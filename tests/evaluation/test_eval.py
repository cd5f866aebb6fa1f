"""`ramet eval` on an endpoint whose replies are scripted."""

import json
import resource
import subprocess
import threading
import time
from itertools import count

import psutil
import pytest

import ramet
from ramet import ConfigError, RunError
from support.endpoint import last_text
from support.project import command, eventually, read_lines
from support.rollouts import tool_call

QUIZ = {"options": [{"A": "yes"}, {"B": "no"}], "expected_answer": "A"}


@pytest.fixture
def quiz(project, endpoint):
    project.ask(endpoint)
    project.configure(env={"main": {"type": "mcqa"}})
    project.write_rows("train.jsonl", [{"prompt": str(index), **QUIZ} for index in range(40)])
    endpoint.script = lambda request: "\\boxed{A}"
    return project


def test_pass_and_majority_for_each_environment(quiz, endpoint):
    replies = {"mostly": iter("AAB?"), "rarely": iter("ABB?"), "split": iter("AABB")}
    endpoint.script = lambda request: f"Try {time.monotonic()}: \\boxed{{{next(replies[last_text(request)])}}}"
    quiz.configure(env={name: {"type": "mcqa"} for name in replies})
    quiz.write_rows("train.jsonl", [{"prompt": name, "task_source": name, **QUIZ} for name in replies])
    (metrics,) = quiz.evaluate("eval.num_repeats=4").metrics("validation")
    found = [[metrics[f"env/{name}/{key}"] for key in ("pass@1", "pass@4", "majority@4")] for name in replies]
    assert found == [[0.5, 1, 1], [0.25, 1, 0], [0.5, 1, 0.5]]
    assert len({request["seed"] for request in endpoint.requests}) == 12 and metrics["gen_tokens_per_sample/mean"] == 3


def test_concurrency_is_bounded_and_a_straggler_holds_up_nothing(quiz, endpoint):
    running, seen = set(), []

    def script(request):
        running.add(threading.get_ident())
        seen.append(len(running))
        eventually(lambda: len(seen) == 40) if last_text(request) == "0" else time.sleep(0.05)
        running.remove(threading.get_ident())
        return "\\boxed{A}"

    endpoint.script = script
    lines = quiz.evaluate("eval.concurrency=4").rollouts("validation")
    assert max(seen) == 4 and [line["row_index"] for line in lines].index(0) > 30


@pytest.mark.parametrize("server", [False, True], ids=["in process", "own server"])
@pytest.mark.slow
def test_two_thousand_rollouts_at_once_with_few_open_files(quiz, server):
    """Failure mode 32."""
    arguments = command("eval", quiz.config, "eval={num_repeats: 10, concurrency: 2000}", f"env.main.server={server}")
    quiz.write_rows("train.jsonl", [{"prompt": str(index), **QUIZ} for index in range(200)])
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        process.rlimit(resource.RLIMIT_NOFILE, (256, 256))
    assert process.returncode == 0
    (metrics,) = quiz.run.metrics("validation")
    assert (metrics["num_rollouts"], metrics["num_unscored_rollouts"]) == (2000, 0)


def test_a_killed_evaluation_resumes_without_asking_twice(quiz, endpoint):
    release = threading.Event()
    endpoint.script = lambda request: "\\boxed{A}" if int(last_text(request)) < 30 or release.wait(30) else ""
    path = quiz.run.path / "rollouts" / "validation_000000.jsonl"
    with subprocess.Popen(command("eval", quiz.config, "eval.num_repeats=2"), stdout=subprocess.DEVNULL) as process:
        assert eventually(lambda: path.exists() and path.read_bytes().count(b"\n") == 60, 60)
        # A request that is still on its way would later be counted as the resumed run's.
        assert eventually(lambda: len(endpoint.requests) == 80)
        process.kill()
    release.set()
    path.write_bytes(path.read_bytes()[:-20])  # As if the kill had come in the middle of a line.
    endpoint.requests.clear()

    run = quiz.evaluate("eval.num_repeats=2")
    assert len(endpoint.requests) == 22 and "29 of 40 prompts are done" in run.log()
    assert sorted((line["row_index"], line["index"]) for line in run.rollouts("validation")) == [
        (n // 2, n % 2) for n in range(80)
    ]
    assert run.column("num_rollouts", "validation") == [80] and [each.name for each in path.parent.iterdir()] == [
        path.name
    ]


@pytest.mark.slow
def test_a_passing_fault_is_retried_and_a_lasting_one_is_never_a_zero(quiz, endpoint):
    calls = count()
    faults = {
        "1": (500, "Broken"),
        "2": (200, "<html>"),
        "3": (400, "beyond the maximum context length"),
        "4": (400, "max_tokens?"),
    }
    endpoint.script = lambda request: (503, "") if next(calls) == 0 else faults.get(last_text(request), "\\boxed{A}")
    (metrics,) = quiz.evaluate("eval.concurrency=1", "eval.limit=6").metrics("validation")
    assert (metrics["reward"], metrics["num_unscored_rollouts"], metrics["prompts/skipped"]) == (1, 3, 1)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ((401, "Wrong key sesame-key"), "Wrong key <secret>. Check its"),
        ((400, "No"), "26 of the last 26"),
        ((200, "{}"), "as nothing has been scored yet.*which is no completion"),
    ],
)
def test_an_endpoint_that_cannot_work_ends_the_evaluation(quiz, endpoint, reply, expected):
    endpoint.script = lambda request: reply
    with pytest.raises(RunError, match=expected):
        quiz.evaluate("policy.generation.api_key=sesame-key")
    assert not [path for path in quiz.run.path.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]


def test_an_endpoint_cannot_be_trained(quiz):
    with pytest.raises(ConfigError, match="cannot be trained"):
        quiz.train()


@pytest.mark.parametrize("baseline", ["weaker", "earlier"], ids=["a model", "an evaluation"])
def test_a_paired_comparison(quiz, endpoint, baseline):
    def script(request):
        right = int(last_text(request)) < (20 if request["model"] == "weaker" else 28)
        return f"\\boxed{{{'BA'[right]}}}"

    endpoint.script = script
    quiz.evaluate("run_dir=earlier", "policy.model_name=weaker")
    result = ramet.evaluate(quiz.config, [f"eval.baseline={baseline}"], quiet=True)
    found = json.loads((quiz.run.path / "comparison.json").read_text())["all"]
    assert [found[key] for key in ("reward", "baseline_reward", "difference", "better", "worse")] == [
        0.7,
        0.5,
        0.2,
        8,
        0,
    ]
    # 8 of 40 differ, so the standard error is 0.063. Unpaired it would be 0.107, and the interval would hold 0.
    assert (found["low"], found["high"]) == pytest.approx((0.2 - 1.96 * 0.063, 0.2 + 1.96 * 0.063), abs=0.03)
    assert result.validation["comparison/difference"] == 0.2 and "a difference of +0.200" in quiz.run.log()


def test_two_local_checkpoints_can_be_compared(project):
    project.train("checkpointing.save_period=1", "policy.optimizer.lr=0.1")
    models = (
        f"{key}=run/checkpoints/step_{step}/model" for key, step in [("policy.model_name", 2), ("eval.baseline", 1)]
    )
    run = project.evaluate("run_dir=compared", *models)
    found = json.loads((run.path / "comparison.json").read_text())["all"]
    assert found["num_prompts"] == 12 and found["low"] < found["difference"] < found["high"]


def test_gyms_files_can_be_written_and_rescored(quiz, endpoint):
    endpoint.script = lambda request: (
        (400, "No") if last_text(request) == "2" else f"\\boxed{{{'AB'[int(last_text(request))]}}}"
    )
    quiz.evaluate("eval={limit: 3, num_repeats: 2, gym_output: out/gym.jsonl}")
    lines = read_lines("out/gym.jsonl")
    assert sorted((line["_ng_task_index"], line["_ng_rollout_index"], line["extracted_answer"]) for line in lines) == [
        (0, 0, "A"),
        (0, 1, "A"),
        (1, 0, "B"),
        (1, 1, "B"),
    ]
    assert lines[0]["response"]["output"][0]["content"][0]["text"].startswith("\\boxed")
    assert [len(read_lines(f"out/gym_{name}.jsonl")) for name in ("failures", "materialized_inputs")] == [2, 6]
    (metrics,) = json.loads((quiz.path / "out/gym_aggregate_metrics.json").read_text())
    assert metrics["agent_metrics"]["pass@2/accuracy"] == metrics["agent_metrics"]["majority@2/accuracy"] == 50
    assert [line["reward"] for line in quiz.rescore("out/gym.jsonl")] == [line["reward"] for line in lines]


def test_an_episode_that_went_on_after_a_malformed_call_is_rescored_from_gyms_file(project, endpoint):
    counting = tool_call("increment_counter", count=1)
    replies = [counting + "<tool_call>garbage", "<tool_call>garbage", counting, "Done"]
    endpoint.script = lambda request: replies[sum(each["role"] == "assistant" for each in request["messages"])]
    project.ask(endpoint)
    project.configure(env={"main": {"type": "counter"}})
    project.write_rows("train.jsonl", [{"prompt": "Count", "initial_count": 0, "expected_count": 2}])
    project.evaluate("eval.gym_output=gym.jsonl")
    (line,) = read_lines("gym.jsonl")
    assert (
        "invalid_tool_call" not in json.dumps(line)
        and line["response"]["output"][0]["content"][0]["text"] == replies[0]
    )
    assert [line["reward"], project.rescore("gym.jsonl")[0]["reward"]] == [1, 1]
