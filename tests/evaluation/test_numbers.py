"""Ordinary edits to data, models and settings never lead to a figure that is wrong."""

import json
import shutil
from collections import Counter
from random import Random

import pytest
from typer.testing import CliRunner

from ramet import ConfigError
from ramet.commands.app import app
from support.endpoint import ScriptedEndpoint
from support.models import tiny_module

VALIDATED = "data.validation=held-out.jsonl"
EXACT = "def custom(answer, row):\n    return float(answer == 'right')\n"


def questions(count):
    return [{"prompt": f"Question {number}", "id": number} for number in range(count)]


def right_for(numbers):
    return lambda request: "right" if int(request["messages"][-1]["content"].split()[1]) in numbers else "wrong"


@pytest.fixture
def asked(project, endpoint):
    """With an earlier evaluation that got the first of ten questions right."""
    project.use(EXACT)
    project.ask(endpoint)
    project.write_rows("train.jsonl", questions(10))
    endpoint.script = right_for({0})
    project.evaluate("run_dir=earlier")
    return project


def test_rows_are_paired_by_their_content(asked, endpoint):
    rows = [dict(reversed(row.items())) | {"note": None} for row in questions(12) if row["id"] != 1]
    asked.write_rows("train.jsonl", Random(0).sample(rows, len(rows)))
    endpoint.script = right_for(range(1, 12))
    run = asked.evaluate("eval.baseline=earlier")
    found = json.loads((run.path / "comparison.json").read_text())["all"]
    assert (found["num_prompts"], found["better"], found["worse"]) == (9, 8, 1)
    assert found["difference"] == pytest.approx(7 / 9) and "2 prompts unpaired, and 1 of the baseline's" in run.log()


@pytest.mark.parametrize(
    ("code", "overrides", "key"),
    [
        (EXACT.replace("==", "!="), [], "env.main.reward"),
        (EXACT, ["env.main.on_error=0"], "env.main.on_error"),
        (EXACT, ["shaping.reward_shaping.stop_properly_penalty_coef=0.5"], "shaping.reward_shaping"),
    ],
)
def test_a_baseline_that_was_graded_by_other_rules_is_refused(asked, endpoint, code, overrides, key):
    asked.write("custom.py", code)
    with pytest.raises(ConfigError, match=f"graded by other rules, as {key}"):
        asked.evaluate("eval.baseline=earlier", *overrides)
    assert len(endpoint.requests) == 10
    assert asked.evaluate("eval={baseline: earlier, allow_other_rules: true}", *overrides).metrics("validation")


def test_the_same_rules_in_another_place_or_with_another_deadline_are_the_same(asked):
    shutil.copy(asked.path / "custom.py", asked.write("moved/graders.py", ""))
    run = asked.evaluate("eval.baseline=earlier", "env.main={reward: 'moved/graders.py:custom', timeout_s: 5}")
    assert json.loads((run.path / "comparison.json").read_text())["all"]["difference"] == 0


def test_a_graders_own_prompt_is_a_rule(asked):
    asked.use(EXACT.replace("row", "row, **_"))
    asked.evaluate("run_dir=earlier", "env.main.args.judge_system_prompt=Be kind")
    with pytest.raises(ConfigError, match=r"as env\.main\.args\.judge_system_prompt changed"):
        asked.evaluate("eval.baseline=earlier", "env.main.args.judge_system_prompt=Be strict")


def test_a_built_in_grader_of_an_earlier_release_counts_only_if_it_paid_alike(project, endpoint):
    project.ask(endpoint)
    project.configure(env={"main": {"type": "string_match"}})
    project.write_rows("train.jsonl", [row | {"expected_answer": "right"} for row in questions(2)])
    earlier = project.evaluate("run_dir=earlier")
    (earlier.path / "setups.jsonl").unlink()
    config = earlier.path / "config.yaml"
    config.write_text(config.read_text().replace("format_version: 2", "format_version: 1"))
    assert (project.evaluate("eval.baseline=earlier").path / "comparison.json").exists()

    lines = [line | {"reward": 1.0, "raw_reward": 1.0} for line in earlier.rollouts("validation")]
    project.write_rows("earlier/rollouts/validation_000000.jsonl", lines)
    with pytest.raises(ConfigError, match="as the built-in grader of main changed"):
        project.evaluate("eval.baseline=earlier")


def test_an_unfinished_evaluation_is_no_baseline(asked):
    (asked.path / "earlier" / "metrics.jsonl").write_text("")
    with pytest.raises(ConfigError, match="holds no finished validation"):
        asked.evaluate("eval.baseline=earlier")


def interrupted(project, *overrides):
    """As if it had been killed after two rollouts."""
    run = project.evaluate(*overrides)
    (run.path / "metrics.jsonl").write_text("")
    rollouts = run.path / "rollouts" / "validation_000000.jsonl"
    rollouts.write_text("".join(rollouts.read_text().splitlines(keepends=True)[:2]))


@pytest.mark.parametrize("by_variable", [False, True])
@pytest.mark.slow
def test_an_evaluation_starts_anew_on_another_endpoint(asked, endpoint, monkeypatch, by_variable):
    def at(url):
        monkeypatch.setenv("WHERE", url)
        return f"policy.generation.base_url={'${oc.env:WHERE}' if by_variable else url}"

    interrupted(asked, at(endpoint.url))
    with ScriptedEndpoint() as other:
        other.script = right_for(range(10))
        assert asked.evaluate(at(other.url)).column("reward", "validation") == [1] and len(other.requests) == 10


@pytest.mark.parametrize("change", ["nothing", "weights", "template"])
@pytest.mark.slow
def test_an_evaluation_starts_anew_on_other_files_under_the_same_name(project, model_dir, change):
    model = shutil.copytree(model_dir, project.path / "model")
    interrupted(project, "policy.model_name=model")
    if change == "weights":
        tiny_module(scale=0.3).save_pretrained(project.path / "other")
        shutil.copy2(project.path / "other" / "model.safetensors", model)
    if change == "template":
        (model / "chat_template.jinja").write_text("Now: " + (model / "chat_template.jinja").read_text())
    assert ("Resuming: 2 of 12" in project.evaluate("policy.model_name=model").log()) == (change == "nothing")


def trained_prompts(run):
    return Counter(line["row"]["prompt"] for line in run.rollouts() if line["index"] == 0)


WHOLE_EPOCH = "grpo={max_num_steps: 99, num_prompts_per_step: 6, num_generations_per_prompt: 2}"


def test_validation_prompts_are_left_out_of_training_also_after_a_resume(project):
    project.write_rows("held-out.jsonl", [{"prompt": f"Row {n} ", "from": "another set"} for n in (0, 5, 6, 11, 99)])
    project.train(VALIDATED, WHOLE_EPOCH, "grpo.max_num_steps=1")
    run = project.train(VALIDATED, WHOLE_EPOCH)
    assert trained_prompts(run) == {f"Row {n}": 1 for n in (1, 2, 3, 4, 7, 8, 9, 10)} and len(run.accounted()) == 8
    assert "4 rows of train.jsonl are left out of training" in run.log()


def test_rows_held_out_of_one_source_are_left_out_of_another(project):
    shutil.copy(project.path / "train.jsonl", project.path / "copy.jsonl")
    run = project.train("data.train=[{path: train.jsonl, split_validation_size: 3}, copy.jsonl]", WHOLE_EPOCH)
    validated = {line["row"]["prompt"] for line in run.rollouts("validation")}
    assert (
        len(validated) == 3 and set(trained_prompts(run).values()) == {2} and not validated & set(trained_prompts(run))
    )


@pytest.mark.parametrize(
    ("data", "count", "warns"),
    [
        ("{validation: train.jsonl}", 12, False),
        ("{validation: {seen: train.jsonl, test: two.jsonl}}", 10, False),
        ("{train: [two.jsonl, held-out.jsonl], validation: train.jsonl}", 4, False),
        ("{train: two.jsonl, validation: train.jsonl}", 2, True),
    ],
)
def test_a_source_that_validation_has_all_of(project, data, count, warns):
    project.write_rows("two.jsonl", [{"prompt": f"Row {number}"} for number in (3, 4)])
    run = project.train(f"data={data}", WHOLE_EPOCH)
    assert len(trained_prompts(run)) == count and ("which this run trains on" in run.log()) == warns


@pytest.mark.parametrize("count", [4, 12])
def test_of_rows_that_share_a_prompt_only_the_same_row_is_left_out(project, count):
    project.write_rows("train.jsonl", [{"prompt": "Play", "id": number} for number in range(count)])
    project.write_rows("held-out.jsonl", [{"prompt": "Play", "id": number} for number in (2, 50)])
    run = project.train(VALIDATED, WHOLE_EPOCH)
    assert sorted(line["row_index"] for line in run.accounted()) == [n for n in range(count) if n != 2]


def test_the_validation_sample_is_fixed_and_has_every_environment(project, endpoint):
    project.ask(endpoint)
    project.configure(env={name: {"reward": "rewards.py:noise"} for name in ("first", "second", "rare")})
    names = ["first"] * 300 + ["second"] * 300 + ["rare"]
    rows = [row | {"task_source": name} for row, name in zip(questions(601), names, strict=True)]

    def sample(rows):
        project.write_rows("held-out.jsonl", rows)
        return project.evaluate(VALIDATED, "grpo.max_val_samples=41").rollouts("validation")

    chosen = sample(rows)
    assert Counter(line["env"] for line in chosen) == {"first": 20, "second": 20, "rare": 1}
    ids = {line["row"]["id"] for line in chosen}
    assert max(ids - {600}) > 400 and len(ids ^ {line["row"]["id"] for line in sample(rows[:0:-1])}) <= 2
    assert len({line["row"]["id"] for line in sample(rows[:41] * 5)}) == 41


def test_the_last_step_is_validated_and_an_export_says_why_it_chose(project):
    project.use(
        "import pathlib\ndef custom(answer, row):\n    return len(list(pathlib.Path('run/rollouts').glob('t*')))"
    )
    run = project.train(VALIDATED, "grpo={max_num_steps: 3, val_period: 2}", "checkpointing.save_period=2")
    assert run.column("step", "validation") == [2, 3]
    said = CliRunner().invoke(app, ["export", "run", "--output", "model"]).output
    assert "Wrote step 3" in said and "the best val:reward: 2 at step 2, 3 at step 3." in said

    project.train(VALIDATED, "grpo={max_num_steps: 4, val_period: 5, val_at_end: false}")
    said = CliRunner().invoke(app, ["export", "run", "--output", "earlier"]).output
    assert "Wrote step 3" in said and "The latest, of step 4, has none" in said


def test_checkpoints_are_ranked_only_against_those_that_were_graded_alike(project):
    every_step = VALIDATED, "grpo.val_period=1", "checkpointing={save_period: 1, keep_top_k: 1}"
    project.use("def custom(answer, row):\n    return 100")
    project.train(*every_step)
    project.use("def custom(answer, row):\n    return 1")
    run = project.train(*every_step, "grpo.max_num_steps=4")
    assert run.checkpoints() == ["step_2", "step_4"]
    said = CliRunner().invoke(app, ["export", "run", "--output", "model"]).output
    assert "Wrote step 4" in said and "Up to step 2, the validation rows or the code were other ones" in said


def test_a_policy_that_judges_again_has_the_weights_that_sampled(project):
    project.configure(judges={"own": {"type": "pairwise", "model": "policy", "verdict": "probabilities"}}, env={})
    more = "checkpointing={save_period: 1, keep_top_k: null}", "policy.optimizer.lr=0.05"
    run = project.train(*more, "grpo={num_prompts_per_step: 1, max_num_steps: 2}")
    for step in (1, 2):
        lines = project.rescore(run.path / f"rollouts/train_00000{step}.jsonl")
        assert [line["reward"] for line in lines] == pytest.approx(
            [line["previous_reward"] for line in lines], abs=1e-4
        )
        assert len({line["reward"] for line in lines}) > 1
    shutil.rmtree(run.path / "checkpoints/step_1")
    with pytest.raises(ConfigError, match="the weights of step 1 sampled these rollouts, and there is no checkpoint"):
        project.rescore(run.path / "rollouts/train_000002.jsonl")
    assert project.rescore(run.path / "rollouts/train_000002.jsonl", "policy.model_name=run/checkpoints/step_2/model")
