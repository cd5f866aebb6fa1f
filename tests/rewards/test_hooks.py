"""The user's own shaping stages and advantage estimators, in whole runs."""

from types import SimpleNamespace

import pytest
import torch

from ramet import ConfigError, Group, RunError
from ramet.commands.check import check
from ramet.records import Task
from ramet.rewards.hooks import rollout_values
from ramet.runtime.hooks import Hook
from support import vllm
from support.project import read_lines
from support.viewer import viewing

HOOKS = """
    import numpy as np
    import torch

    import ramet

    def brief(group, cost=0.125):
        assert type(group) is ramet.Group
        return np.array([rollout.reward - cost * len(rollout.token_ids) for rollout in group.rollouts])

    class Surprise:
        def __init__(self, weight):
            self.weight = weight

        def __call__(self, group):
            return [rollout.reward - self.weight * sum(rollout.logprobs) for rollout in group.rollouts]

    def first_token(group, scale=1):
        forms = list, np.array, lambda values: torch.tensor(values, requires_grad=True), lambda values: values[0]
        pairs = zip(forms, group.rollouts)
        return [form([scale * each.reward] + [0.0] * (len(each.token_ids) - 1)) for form, each in pairs]

    def vandal(group):
        rewards = [rollout.reward for rollout in group.rollouts]
        group.row.clear()
        for rollout in group.rollouts:
            assert rollout.messages[-1]["content"] == rollout.answer
            rollout.messages[-1]["content"] = "gone"
            for part in (rollout.messages, rollout.token_ids, rollout.logprobs):
                part.clear()
            rollout.components["added"] = 1.0
        return rewards

    def faulty(group, result):
        return eval(result) if group.row["id"] == 4 else [rollout.reward for rollout in group.rollouts]

    async def waiting(group):
        return []
"""
STAGES = "shaping.custom=[hooks.py:brief, {name: 'hooks.py:Surprise', args: {weight: 0.5}}]"
PER_TOKEN = "grpo.adv_estimator={name: 'hooks.py:first_token', args: {scale: 2}}"


@pytest.fixture
def project(project):
    project.write("hooks.py", HOOKS)
    project.score_in_process()
    return project


def assert_shaped(lines):
    assert lines
    for line in lines:
        (turn,) = line["turns"]
        changes = {"brief": -0.125 * len(turn["token_ids"]), "Surprise": -0.5 * sum(turn["logprobs"])}
        assert line["shaping"] == pytest.approx(changes, abs=1e-4)
        assert line["reward"] == pytest.approx(line["raw_reward"] + sum(changes.values()), abs=1e-4)


def assert_credited(lines):
    for line in lines:
        first, others = 2 * line["reward"], [0] * (len(line["turns"][0]["token_ids"]) - 1)
        assert line["advantage"] == pytest.approx(first if line["index"] == 3 else [first, *others])


def test_hooks_hold_in_training_validation_rescoring_and_the_viewer(project):
    run = project.train(STAGES, PER_TOKEN, "data.validation=held-out.jsonl")
    assert_shaped(run.rollouts())
    assert_shaped(run.rollouts("validation"))
    assert_credited(run.rollouts())
    assert max(run.column("shaping/brief")) < 0 < min(run.column("shaping/Surprise", "validation"))
    assert min(run.column("grad_norm")) > 0

    saved = run.path / "rollouts" / "train_000001.jsonl"
    assert_shaped(project.rescore(saved, STAGES))
    row = read_lines(saved)[0]["row_index"]
    project.write("broken.py", f"def stage(group): return [1 / (group.row['id'] - {row})] * 4")
    with pytest.raises(RunError, match=rf"Row {row} of train\.jsonl: the hook stage of shaping\.custom raised Zero"):
        project.rescore(saved, "shaping.custom=[broken.py:stage]")

    project.write("hooks.py", "open('imported', 'w').close()")
    with viewing(run.path) as viewer:
        detail = viewer.ask("group", file=saved.name, id="train-0")
    assert detail["estimator"].endswith("hooks.py:first_token") and not (project.path / "imported").exists()
    assert [list(each["shaping"]) for each in detail["rollouts"]] == [["brief", "Surprise"]] * 4
    assert_credited(detail["rollouts"])


@pytest.mark.slow
def test_hooks_hold_under_staleness_on_vllm(project, model_dir):
    with vllm.StandIn(model_dir) as server:
        generation = {"backend": "vllm_http", "max_new_tokens": 4, "vllm_cfg": {"urls": [server.url]}}
        project.configure(policy={"model_name": str(model_dir), "device": "cpu", "generation": generation})
        run = project.train(STAGES, PER_TOKEN, "grpo={max_trajectory_age_steps: 1, max_num_steps: 3}")
    assert len(run.accounted()) == 9 and max(run.column("max_trajectory_age")) == 1
    assert_shaped(run.rollouts())
    assert_credited(run.rollouts())


@pytest.mark.slow
def test_stages_run_after_the_built_in_ones_and_each_has_its_own_name(project):
    twice = "custom: [hooks.py:vandal, {name: 'hooks.py:brief', args: {cost: 0}}, hooks.py:brief]"
    run = project.train(f"shaping={{reward_scaling: {{target_max: 3}}, {twice}}}", "grpo.max_num_steps=1")
    for line in run.rollouts():
        assert list(line["shaping"]) == ["reward_scaling", "vandal", "brief", "brief_2"]
        assert line["reward"] == pytest.approx(3 * line["raw_reward"] - 0.125 * len(line["turns"][0]["token_ids"]))


@pytest.mark.slow
def test_eval_shapes_and_refuses_a_baseline_that_an_edited_stage_has_graded(project):
    settings = [STAGES, "data.validation=held-out.jsonl"]
    assert_shaped(project.evaluate(*settings).rollouts("validation"))
    project.evaluate(*settings, "run_dir=same", "eval.baseline=run")
    project.write("hooks.py", HOOKS.replace("0.125", "0.25"))
    with pytest.raises(ConfigError, match=r"graded by other rules, as shaping\.custom changed"):
        project.evaluate(*settings, "run_dir=edited", "eval.baseline=run")


@pytest.mark.slow
def test_a_hook_cannot_change_the_records(project):
    project.write("plain.py", "def vandal(group): return [rollout.reward for rollout in group.rollouts]")
    plain, changed = (
        project.train(
            f"run_dir={name}", f"shaping.custom=[{name}.py:vandal]", f"grpo.adv_estimator.name={name}.py:vandal"
        )
        for name in ("plain", "hooks")
    )
    assert changed.without_timing() == plain.without_timing() and torch.equal(changed.weights(2), plain.weights(2))


@pytest.mark.slow
def test_an_estimator_of_ones_own_needs_no_siblings(project):
    run = project.train(PER_TOKEN, "grpo={num_generations_per_prompt: 1, max_num_steps: 1}")
    assert run.outcomes() == ["trained" if line["reward"] else "no_signal" for line in run.rollouts()]
    assert run.column("grad_norm")[0] > 0
    assert_credited(run.rollouts())


@pytest.mark.parametrize(
    ("per_token", "result", "words"),
    [
        (False, "[1, 2, 3]", r"returned \[1, 2, 3\], not a list with a value for each of 2 rollouts"),
        (False, "[0, [1, 1]]", r"returned \[1, 1\] for rollout 1, not a finite number"),
        (False, "[None, 0]", "returned None for rollout 0"),
        (True, "torch.ones(2) / 0", "returned inf for rollout 0"),
        (True, "np.ones((2, 9))", "returned 9 values for the 2 tokens of rollout 0"),
        (True, "[0, [0, np.nan]]", "returned nan for rollout 1"),
    ],
)
def test_a_wrong_result_is_described(project, per_token, result, words):
    hook = Hook("key", f"{project.path}/hooks.py:faulty", {"result": result})
    rollout = SimpleNamespace(completion=SimpleNamespace(num_sampled=2))
    group = Group(Task("", "main", (), {"id": 4}, "rows.jsonl", 4), (rollout, rollout))
    with pytest.raises(RunError, match=rf"Row 4 of rows\.jsonl: the hook faulty of key {words}"):
        rollout_values(hook, group, per_token=per_token)


@pytest.mark.parametrize(
    ("key", "result", "words"),
    [
        ("shaping.custom", "[0, [1], 0, 0]", r"returned \[1\] for rollout 1, not a finite number"),
        ("grpo.adv_estimator.name", "group.row['level']", "raised KeyError: 'level'"),
    ],
)
def test_a_fault_names_the_hook_and_the_row_and_the_run_is_saved(project, key, result, words):
    entry = {"name": "hooks.py:faulty", "args": {"result": result}}
    if key == "shaping.custom":
        project.configure(shaping={"custom": [entry]})
    else:
        project.configure(grpo={"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "adv_estimator": entry})
    with pytest.raises(RunError, match=rf"Row 4 of train\.jsonl: the hook faulty of {key} {words}"):
        project.train("data.shuffle=false")
    assert project.run.checkpoints() == ["step_1"]
    assert [line["outcome"] for line in project.run.accounted()] == ["trained"] * 3 + ["unused"] * 3
    assert "in faulty" in project.run.log() or "raised" not in words


@pytest.mark.slow
@pytest.mark.parametrize("key", ["shaping.custom=[%s]", "grpo.adv_estimator.name=%s"])
def test_check_runs_the_hooks(project, key):
    project.write("broken.py", "def stage(group): return []")
    with pytest.raises(RunError, match=r"Row \d+ of train\.jsonl: the hook stage of .* returned \[\]"):
        check(project.config, [key % "broken.py:stage"], static=False)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("shaping.custom=[hooks.py:breif]", "shaping.custom: .*does not exist; the nearest name is brief"),
        ("shaping.custom=[hooks.py:faulty]", r"faulty cannot be called with \(group\).*'result'"),
        ("shaping.custom=[hooks.py:Surprise]", "loading .*Surprise failed.*'weight'"),
        ("shaping.custom=[hooks.py:waiting]", "waiting is async"),
        ("shaping.custom=[brief]", "shaping.custom.0: should look like 'file.py:name'"),
        ("grpo.adv_estimator.name=hooks.py:gone", "grpo.adv_estimator.name: .*does not exist"),
        ("grpo.adv_estimator.name=gpro", "should be 'grpo', .* or 'file.py:name', not 'gpro'"),
        ("grpo.adv_estimator.args.scale=2", "args: has no effect on a built-in estimator"),
        ("grpo.adv_estimator={name: 'hooks.py:brief', normalize_rewards: false}", "normalize_rewards: has no effect"),
    ],
)
def test_a_wrong_hook_is_refused_before_anything_starts(project, override, words):
    with pytest.raises(ConfigError, match=words):
        project.train(override)
    assert not project.run.path.exists()
