import json

import pytest

from ramet import ConfigError, RunError

VALIDATION = "data.validation=held-out.jsonl"


def test_validation_runs_when_asked_and_leaves_training_unchanged(project):
    steps = "grpo={max_num_steps: 5, num_prompts_per_step: 2}"
    validated = project.train(steps, VALIDATION, "grpo={val_period: 2, val_at_start: true, val_at_end: true}")
    assert validated.column("step", "validation") == [0, 2, 4, 5]
    assert validated.rollouts() == project.train(steps, "run_dir=plain").rollouts()


def test_named_sets_and_pass_at_k(project):
    project.use("def custom(answers, row):\n  return row['rewards']", "group_reward")
    project.write_rows("easy.jsonl", [{"prompt": "a", "rewards": [1, 1, 1, 1]}, {"prompt": "b", "rewards": [0] * 4}])
    project.write_rows("hard.jsonl", [{"prompt": "c", "rewards": [0, 0, 1, 0]}])
    run = project.evaluate(
        "data.validation={easy: easy.jsonl, hard: hard.jsonl}", "grpo.val_num_generations_per_prompt=4"
    )
    (metrics,) = run.metrics("validation")
    assert [metrics[f"set/hard/pass@{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert [metrics[f"set/easy/pass@{k}"] for k in (1, 2, 4)] == [0.5] * 3
    assert (metrics["reward"], metrics["pass@4"]) == pytest.approx((5 / 12, 2 / 3))
    assert [line["set"] for line in run.rollouts("validation")] == ["easy"] * 8 + ["hard"] * 4


def test_with_graded_rewards_pass_at_k_is_the_expected_best(project):
    project.use("def custom(answers, row):\n  return [0.01, 0.2, 0.5]", "group_reward")
    (metrics,) = project.evaluate("eval.num_repeats=3").metrics("validation")
    assert [metrics[f"pass@{k}"] for k in (1, 2, 3)] == pytest.approx([0.71 / 3, 0.4, 0.5])


def test_evaluating_a_checkpoint_repeats_its_validation(project):
    trained = project.train(VALIDATION, "grpo.val_at_end=true")
    evaluated = project.evaluate(VALIDATION, "run_dir=evaluation", "policy.model_name=run/checkpoints/step_2/model")
    answers = [[line["answer"] for line in run.rollouts("validation")] for run in (trained, evaluated)]
    assert answers[0] == answers[1] and len(answers[0]) == 4
    assert evaluated.metrics() == [] and evaluated.checkpoints() == []


def test_held_out_rows_are_validated_and_evaluated_but_never_trained_on(project):
    project.configure(data={"train": {"path": "train.jsonl", "split_validation_size": 0.25}})
    run = project.train("grpo.max_num_steps=9", "grpo.val_at_end=true")
    held_out = {line["row"]["id"] for line in run.rollouts("validation")}
    assert len(held_out) == 3
    assert sorted(line["row_index"] for line in run.accounted()) == sorted(set(range(12)) - held_out)
    both = project.evaluate(
        f"run_dir={project.path / 'eval'}", "seed=5", f"data.validation={project.path}/held-out.jsonl"
    )
    prompts = {line["row"]["prompt"] for line in both.rollouts("validation")}
    assert prompts == {*(f"Row {index}" for index in held_out), *(f"Held out {index}" for index in range(4))}
    with pytest.raises(ConfigError, match="position in the data is lost"):
        project.train("data.train.split_validation_size=0")


@pytest.mark.slow
def test_two_templates_are_compared_on_the_same_rows_and_a_changed_one_is_noticed(project):
    project.configure(data={"train": {"path": "train.jsonl", "split_validation_size": 4, "prompt_file": "form.txt"}})
    project.write("form.txt", "Do {}")
    first = project.train("grpo.val_at_end=true")
    assert first.rollouts()[0]["messages"][0]["content"].startswith("Do Row")
    form = project.write("form.txt", "Try {}")
    second = project.evaluate(f"run_dir={project.path / 'eval'}", f"eval.baseline={first.path}")
    assert json.loads((second.path / "comparison.json").read_text())["all"]["num_prompts"] == 4
    assert "form.txt has changed" in project.train("grpo.max_num_steps=3").log()
    with pytest.raises(ConfigError, match="gym_output"):
        project.evaluate(f"run_dir={project.path / 'eval'}", f"eval.gym_output={form}")
    assert form.read_text() == "Try {}"


def test_rescoring_sees_the_prompt_with_what_its_source_adds(project):
    source = """
        import ramet

        class custom(ramet.Environment):
            def score(self, episode):
                return float(episode.messages[0]["content"] == "Be kind." and "Do" in episode.messages[1]["content"])
    """
    project.use(source, kind="type")
    project.write("form.txt", "Do {}")
    project.configure(data={"train": {"path": "train.jsonl", "prompt_file": "form.txt", "system_prompt": "Be kind."}})
    rescored = project.rescore(project.train().path / "rollouts" / "train_000001.jsonl")
    assert [(line["previous_reward"], line["reward"]) for line in rescored] == [(1, 1)] * 12


@pytest.mark.parametrize("key", ["system_prompt", "prompt_file"])
def test_what_a_source_adds_to_prompts_is_refused_for_an_agent(project, key):
    project.use("def custom(base_url, row):\n  return 1.0", "agent")
    with pytest.raises(ConfigError, match=f"the source's {key} has no effect on main"):
        project.train(f"data.train={{path: {project.path / 'train.jsonl'}, {key}: {project.write('form.txt', '{}')}}}")


def test_validation_has_its_own_temperature_and_size(project):
    project.write_rows("held-out.jsonl", [{"prompt": "The same"}] * 9)
    for temperature, distinct in [("null", 5), (0, 1)]:
        sizes = "eval={limit: 5, concurrency: 2}"
        lines = project.evaluate(VALIDATION, sizes, f"policy.generation.val_temperature={temperature}").rollouts(
            "validation"
        )
        assert (len(lines), len({tuple(line["turns"][0]["token_ids"]) for line in lines})) == (5, distinct)
    assert (project.run.path / "previous/1/metrics.jsonl").exists()


def test_a_run_stops_at_a_validation_threshold(project):
    stop = "grpo={val_period: 1, stop_at_validation_metric: reward, stop_at_validation_threshold: 0.01}"
    run = project.train(VALIDATION, stop)
    assert run.column("step") == [1] and run.checkpoints() == ["step_1"]


def test_a_misspelt_metric_ends_the_run_and_keeps_its_work(project):
    with pytest.raises(ConfigError, match="no metric 'rewrd'; the nearest is 'reward'"):
        project.train(VALIDATION, "grpo.val_period=1", "checkpointing.metric_name=val:rewrd")
    assert project.run.checkpoints() == ["step_1"]


def test_an_evaluation_that_scores_nothing_fails(project):
    project.use("def custom(answer, row):\n  return row['expected']")
    with pytest.raises(RunError, match="KeyError: 'expected'"):
        project.evaluate()


def test_an_evaluation_cannot_overwrite_a_training_run(project):
    before = project.train().without_timing()
    with pytest.raises(ConfigError, match="holds a training run"):
        project.evaluate()
    assert project.run.without_timing() == before
