"""Each finding comes from a real run that is broken on purpose. Only the model's replies are ever scripted."""

import math
import re
from dataclasses import replace
from random import Random

import pytest
import yaml

from ramet.config.keys import ANY_NAME, fields
from ramet.config.schema import Config
from ramet.engines.local.engine import LocalEngine
from ramet.report.diagnosis import RunHistory, findings
from support.engines import ScriptedEngine, script_replies
from support.judging import judge_at, prefers_longer, shown
from support.project import read_lines

pytestmark = pytest.mark.slow

KEYS = {key for key, _ in fields(Config)}
SETTING = re.compile(r"\b(?:policy|grpo|loss_fn|shaping|judges|data)\.[\w.]*\w")
LETTERS = "env.main.reward=rewards.py:letters"


def steps(count):
    return f"grpo={{max_num_steps: {count}, max_num_epochs: null}}"


def finding(run, topic, severity="warning"):
    """It must also be in the log, and name only metrics and settings that exist."""
    lines = read_lines(run.path / "metrics.jsonl")
    case = RunHistory(yaml.safe_load((run.path / "config.yaml").read_text()))
    for line in lines:
        case.add(line)
    (chosen,) = [each for each in findings(case) if each.topic == topic]
    assert chosen.severity == severity and any(chosen.metric in line for line in lines)
    named = {key.replace("judges.panel", f"judges.{ANY_NAME}") for key in SETTING.findall(chosen.advice)}
    assert named and named <= KEYS
    during, at_the_end = run.log().split("Diagnosis: ")
    assert f"- {chosen.title}" in at_the_end and chosen.evidence in at_the_end and chosen.advice in at_the_end
    assert (f"WARNING {chosen.title}" in during) == (severity == "warning" and bool(run.metrics()))
    return chosen


def script_by_row(project, monkeypatch, reply, count):
    """Rows in their order, each answered with `reply(row, seed)`."""
    project.write_rows("train.jsonl", [{"prompt": f"Row {index}", "id": index} for index in range(count)])
    project.configure(data={"train": "train.jsonl", "shuffle": False})

    async def generate(self, request):
        script = ScriptedEngine(lambda prompt, _: reply(int(re.search(r"Row (\d+)", prompt)[1]), request.seed))
        return await script.generate(request)

    monkeypatch.setattr(LocalEngine, "generate", generate)


def test_no_spread_is_found_in_the_environment_that_has_none(project):
    project.write_rows("train.jsonl", [{"prompt": f"{n}", "task_source": ["a/flat", "b"][n % 2]} for n in range(36)])
    project.configure(env={"a/flat": {"reward": "rewards.py:constant"}, "b": {"reward": "rewards.py:noise"}})
    found = finding(project.train(steps(12)), "no_spread")
    assert found.env == "a/flat" and "mean reward is 0.7" in found.evidence


def test_a_dead_environment_is_not_taken_for_a_learned_one(project):
    project.write_rows("train.jsonl", [{"prompt": f"{n}", "task_source": "ab"[n % 2]} for n in range(64)])
    project.write(
        "odd.py",
        "import ramet\ndef f(answer, row):\n  return ramet.Score(-len(answer), metrics={'total_reward/mean': 1})",
    )
    project.configure(env={"a": {"reward": "rewards.py:constant"}, "b": {"reward": "odd.py:f"}})
    assert finding(project.train("grpo.num_prompts_per_step=64"), "no_spread").env == "a"


def test_a_warning_that_has_passed_is_still_told_at_the_end(project, monkeypatch):
    script_by_row(project, monkeypatch, lambda row, seed: "a" * (seed % 3 * (row >= 15)), 24)
    assert "- Earlier in the run: No reward spread" in project.train(steps(8), LETTERS).log()


def test_a_task_that_has_been_learned_is_no_fault(project, monkeypatch):
    script_by_row(project, monkeypatch, lambda row, seed: "abc" if row >= 6 or seed % 2 else "1", 21)
    run = project.train(steps(7), LETTERS)
    assert finding(run, "learned", "note").steps == (3, 7) and "No reward spread" not in run.log()


@pytest.mark.parametrize(
    ("solved", "has_stalled"), [(lambda row: row % 2, True), (lambda row: row % 2 or row > 56, False)]
)
def test_a_model_that_solves_only_one_kind_of_prompt_has_stalled(project, monkeypatch, solved, has_stalled):
    script_by_row(project, monkeypatch, lambda row, seed: "abc" if (solved(row) if row > 5 else seed % 2) else "1", 72)
    run = project.train(steps(24), LETTERS)
    assert ("The run has stalled" in run.log()) == has_stalled
    if has_stalled:
        found = finding(run, "stalled")
        assert found.steps == (13, 24) and "near 0.375, where the best is 0.75, and 36 of the 36" in found.evidence
        assert "- No reward spread" not in run.log()


@pytest.mark.parametrize("command", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("limit", "key"),
    [
        ("policy.generation.max_new_tokens=2", "max_new_tokens from 2"),
        ("policy.max_total_sequence_length=15", "policy.max_total_sequence_length"),
    ],
)
def test_truncation_names_the_limit_that_was_met(project, command, limit, key):
    assert key in finding(getattr(project, command)(limit, steps(4), "eval.num_repeats=4"), "truncated").advice


def test_a_huge_learning_rate_collapses_the_entropy(project):
    run = project.train(steps(8), "policy.optimizer.lr=3.0")
    assert f"fell from {run.column('approx_entropy')[0]:.2f} nats" in finding(run, "entropy_collapse").evidence


def test_a_sampler_with_other_probabilities(project, monkeypatch):
    script_replies(monkeypatch, ["a", "b"])
    assert "above 1.05 on 1 of the last 1 steps" in finding(project.train(steps(1)), "sampler_mismatch").evidence


def test_weights_that_move_far_within_the_lag_are_no_mismatch(project):
    run = project.train(steps(12), "policy.optimizer.lr=0.05", "grpo.max_trajectory_age_steps=2")
    assert "grpo.max_trajectory_age_steps" in finding(run, "stale_rollouts").advice
    first, *later = run.column("on_policy_mult_prob_error")
    assert 1 <= max(first, *filter(None, later)) < 1.001 and "disagree" not in run.log()


def test_a_mismatch_that_begins_under_a_lag_is_not_taken_for_staleness(project, monkeypatch):
    """The engine's log-probabilities are off by 0.3 once it has been updated, and the weights hardly move."""
    generate = LocalEngine.generate

    async def misreported(engine, request):
        turn = await generate(engine, request)
        pairs = zip(turn.logprobs, turn.versions, strict=True)
        return replace(turn, logprobs=tuple(logprob - 0.3 * (version > 0) for logprob, version in pairs))

    monkeypatch.setattr(LocalEngine, "generate", misreported)
    run = project.train(steps(12), "policy.optimizer.lr=1e-6", "grpo.max_trajectory_age_steps=2")
    assert finding(run, "sampler_mismatch").metric == "on_policy_mult_prob_error"
    assert max(filter(None, run.column("on_policy_mult_prob_error"))) == pytest.approx(math.exp(0.3), rel=1e-3)


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ({"max_trajectory_age": 0}, ["token_mult_prob_error"]),
        ({"max_trajectory_age": 1}, []),
        ({"max_trajectory_age": 1, "on_policy_mult_prob_error": 1.1, "num_on_policy_tokens": 3}, []),
        (
            {"max_trajectory_age": 1, "on_policy_mult_prob_error": 1.1, "num_on_policy_tokens": 300},
            ["on_policy_mult_prob_error"],
        ),
    ],
    ids=["format 1", "format 1, off-policy", "few tokens", "many tokens"],
)
def test_only_a_gap_on_equal_weights_is_a_mismatch(line, metrics):
    case = RunHistory({})
    case.add({"split": "train", "step": 1, "token_mult_prob_error": 1.3, **line})
    assert [each.metric for each in findings(case) if each.topic == "sampler_mismatch"] == metrics


def test_updates_within_a_step_are_no_mismatch(project):
    within = ["policy.train_global_batch_size=4", "policy.optimizer.lr=0.05"]
    run = project.train(steps(1), *within)
    assert run.column("num_updates")[0] > 1 and run.column("on_policy_mult_prob_error")[0] < 1.001


def test_a_model_that_learns_only_to_avoid_a_penalty(project):
    penalty = {"enabled": True, "max_response_length": 16, "overlong_buffer_length": 15, "overlong_buffer_penalty": 1}
    project.configure(shaping={"reward_shaping": penalty}, env={"main": {"reward": "rewards.py:constant"}})
    more = "grpo.num_generations_per_prompt=12", "policy={optimizer: {lr: 0.01}, generation: {max_new_tokens: 16}}"
    found = finding(project.train(steps(18), *more), "shaping_gamed")
    assert "the raw one from 0.7 to 0.7" in found.evidence and "shaping.reward_shaping" in found.advice


@pytest.mark.parametrize("gains", [False, True])
def test_answers_that_grow_are_a_fault_only_without_gain(project, monkeypatch, gains):
    script_by_row(project, monkeypatch, lambda row, seed: "ab"[: seed % 3] + "1a"[gains] * (row // 2), 36)
    run = project.train(steps(12), LETTERS, "policy.generation.max_new_tokens=30")
    assert "Answers grow" not in run.log() if gains else finding(run, "length_growth").steps == (1, 12)


def test_a_falling_reward(project, monkeypatch):
    script_by_row(project, monkeypatch, lambda row, seed: "a" * (seed % 2 + 9 - row // 4), 36)
    run = project.train(steps(12), LETTERS, "policy.generation.max_new_tokens=12")
    assert finding(run, "falling").metric == "env/main/reward"


def test_a_learning_rate_that_moves_nothing(project):
    run = project.train(steps(60), "seed=1", "policy={optimizer: {lr: 1.0e-9}, generation: {max_new_tokens: 1}}")
    assert "policy.optimizer.lr from 1e-09" in finding(run, "flat").advice


@pytest.mark.parametrize(
    ("script", "topic", "words"),
    [
        (lambda _: "<answer>7</answer>", "judge_bias", "whichever answer is shown second: -1.00"),
        (prefers_longer, "judge_bias", "prefers the longer 100% of the time"),
        (
            lambda request: "Hm" if "dddd" in shown(request) else "<answer>4</answer>",
            "judge_failures",
            "gave no verdict",
        ),
    ],
)
def test_a_bad_judge(project, monkeypatch, endpoint, script, topic, words):
    script_replies(monkeypatch, ["a", "bb", "ccc", "dddd"])
    endpoint.script = script
    project.configure(env={"main": {}}, judges={"panel": judge_at(endpoint, max_retries=0)})
    assert words in finding(project.train(steps(4), "policy.generation.max_new_tokens=6"), topic).evidence


def test_an_environment_with_few_rows_is_starved_unless_weights_say_so(project):
    rows = [{"prompt": f"{n}", "task_source": "common" if n else "rare"} for n in range(60)]
    project.write_rows("train.jsonl", rows)
    project.configure(env={name: {"reward": "rewards.py:noise"} for name in ("common", "rare")})
    large = "grpo={num_prompts_per_step: 30, num_generations_per_prompt: 2}"
    found = finding(project.train(large), "starved")
    assert found.env == "rare" and "1 of the 60 prompts" in found.evidence
    assert "Starved" not in project.train(large, "run_dir=meant", "data.train={path: train.jsonl, weight: 1}").log()


def test_an_environment_that_the_order_of_the_rows_never_reaches_is_starved(project):
    project.write_rows("train.jsonl", [{"prompt": f"{n}", "task_source": "ab"[n // 60]} for n in range(120)])
    project.configure(env={name: {"reward": "rewards.py:noise"} for name in "ab"})
    run = project.train("grpo={num_prompts_per_step: 30, num_generations_per_prompt: 2}", "data.shuffle=false")
    assert "set data.shuffle" in finding(run, "starved").advice


def test_an_environment_whose_prompts_do_not_fit_is_starved(project):
    rows = [{"prompt": "x" * (300 if n % 2 else 3), "task_source": "long" if n % 2 else "short"} for n in range(24)]
    project.write_rows("train.jsonl", rows)
    project.configure(env={name: {"reward": "rewards.py:noise"} for name in ("long", "short")})
    found = finding(project.train("grpo.num_prompts_per_step=12"), "starved")
    assert found.env == "long" and "12 ended as skipped" in found.evidence


def test_tool_calls_that_fail(project, monkeypatch):
    script_replies(monkeypatch, ['<tool_call>{"name": "look", "arguments": {}}</tool_call>'], then="a")
    source = """
        import ramet

        class custom(ramet.Environment):
            @ramet.tool
            def look(self, key: str) -> str:
                "Look."
                return key

            def score(self, episode):
                return 1.0
    """
    project.use(source, kind="type")
    project.write("template.jinja", "{% for m in messages[-3:] %}<turn>{{ m.role[0] }}:<end>{% endfor %}<turn>a:")
    run = project.train("policy={generation: {max_new_tokens: 80}, tokenizer: {chat_template: template.jinja}}")
    assert "24 of the 24 calls" in finding(run, "tool_errors").evidence


def test_a_slow_environment_is_where_the_time_goes(project):
    project.use("import asyncio\nasync def custom(answer, row):\n  await asyncio.sleep(0.5)\n  return len(answer)")
    assert "% waiting for environments and judges" in finding(project.train(steps(5)), "waiting").evidence


def test_a_resumed_run_is_diagnosed_from_its_start(project):
    project.configure(env={"main": {"reward": "rewards.py:constant"}})
    assert "No reward spread" not in project.train(steps(3)).log()
    assert "WARNING No reward spread in main. In 15 of the 15 groups in steps 1 to 5" in project.train(steps(5)).log()


@pytest.mark.parametrize("seed", range(4))
def test_the_noise_of_a_small_healthy_run_is_no_finding_at_any_step(seed):
    random, case = Random(seed), RunHistory({})
    for step in range(1, 81):
        chances = [min(1, max(0, random.gauss(0.2 + step / 130, 0.3))) for _ in range(4)]
        groups = [[random.random() < chance for _ in range(8)] for chance in chances]
        reward, flat = sum(map(sum, groups)) / 32, sum(len(set(group)) == 1 for group in groups)
        penalty = random.gauss(-0.1, 0.03)
        metrics = {"reward": reward, "total_reward/mean": reward, "total_reward/min": 0, "total_reward/max": 1}
        metrics |= {"shaped_reward": reward + penalty, "shaping/length_penalty": penalty, "num_rollouts": 32}
        metrics |= {"prompts/no_signal": flat, "prompts/trained": 4 - flat, "truncation_rate": random.random() / 2}
        metrics |= {"gen_tokens_per_sample/mean": random.lognormvariate(3, 0.3), "approx_entropy": random.random()}
        case.add({"split": "train", "step": step, **metrics, **{f"env/e/{k}": v for k, v in metrics.items()}})
        assert not findings(case)
    assert case.trained()[0].steps == (1, 80)


def test_rescoring_reports_a_bias_too(project, monkeypatch, endpoint, caplog):
    script_replies(monkeypatch, ["a", "b", "c", "d"])
    rollouts = project.train().path / "rollouts" / "train_000001.jsonl"
    endpoint.script = lambda _: "<answer>1</answer>"
    project.configure(env={"main": {}}, judges={"panel": judge_at(endpoint)})
    project.rescore(rollouts)
    assert "has a position bias. It prefers whichever answer is shown first" in caplog.text


@pytest.mark.parametrize("reward", [None, 0.5])
def test_the_rules_on_rewards_leave_a_run_without_any_alone(reward):
    case = RunHistory({})
    for step in range(1, 71):
        own = {"reward": reward, "total_reward/mean": reward, "num_rollouts": 8, "prompts/trained": 8}
        own["gen_tokens_per_sample/mean"] = step
        line = own | {f"env/main/{name}": value for name, value in own.items()}
        case.add(line | {"split": "train", "step": step, "approx_entropy": 0.9**step})
    expected = {"flat", "length_growth", "entropy_collapse"} if reward else set()
    assert {each.topic for each in findings(case)} == expected
