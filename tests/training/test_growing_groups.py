"""Whole runs whose groups grow."""

from collections import Counter
from statistics import fmean

import pytest
import torch

from ramet import ConfigError
from support.judging import judge_at, prefers_longer

RARE = """
    import asyncio
    import random

    async def custom(answer, row):
        await asyncio.sleep(random.random() / 50)
        return float(row["id"] % 3 == 0 or sum(answer.encode()) % 16 == 0)
"""
GROWING = "grpo={max_generations_per_prompt: 32, max_growth_cost: 3, max_num_steps: 3}"


@pytest.mark.parametrize(
    "mode",
    [
        "deterministic=true",
        pytest.param("grpo.max_trajectory_age_steps=1", marks=pytest.mark.slow),
        pytest.param("grpo.use_dynamic_sampling=true", marks=pytest.mark.slow),
        pytest.param("env.main.server=true", marks=pytest.mark.slow),
    ],
)
def test_a_rare_success_is_found_and_trained_on_with_its_whole_group(project, mode):
    project.use(RARE)
    run = project.train(GROWING, mode)
    groups = {line["group_id"]: [] for line in run.accounted() if line["outcome"] != "unused"}
    for line in run.rollouts():
        groups[line["group_id"]].append(line)
    grown = [group for group in groups.values() if len(group) > 4]
    assert all(line["reward"] == 0 for group in grown for line in group[:4])
    trained = [group for group in grown if group[0]["outcome"] == "trained"]
    assert trained and all((line["advantage"] > 0) == line["reward"] for group in trained for line in group)
    assert sum(run.column("num_added_rollouts")) == sum(len(group) - 4 for group in grown)
    assert sum(run.column("num_rollouts")) == len(run.rollouts())
    assert run.column("token_mult_prob_error")[0] < 1.001

    first_step = [line["group_id"] for line in run.ledger() if line["step"] == 1]
    first_rounds = [line["reward"] for name in first_step for line in groups[name][:4]]
    assert run.column("reward")[0] == pytest.approx(fmean(first_rounds))


@pytest.mark.slow
def test_a_seed_decides_the_run_however_long_scoring_takes_and_across_a_resume(project):
    project.use(RARE)
    whole = project.train(GROWING, "run_dir=whole")
    project.train(GROWING, "grpo.max_num_steps=1")
    resumed = project.train(GROWING)
    assert all(whole.column("num_added_rollouts")[1:])
    assert whole.without_timing() == resumed.without_timing() and torch.equal(whole.weights(3), resumed.weights(3))


@pytest.mark.slow
def test_judged_groups_and_validation_keep_their_size(project, endpoint):
    endpoint.script = prefers_longer
    project.write_rows("train.jsonl", [{"prompt": f"{n}", "task_source": "ab"[n % 2]} for n in range(6)])
    project.write_rows("held-out.jsonl", [{"prompt": "Held out", "task_source": "a"}])
    project.configure(
        env={name: {"reward": "rewards.py:constant"} for name in "ab"},
        judges={"panel": judge_at(endpoint, agent_names=["b"])},
    )
    run = project.train(GROWING, "data.validation=held-out.jsonl")
    sizes = Counter((line["env"], line["group_id"]) for line in run.rollouts())
    assert {(env, size > 4) for (env, _), size in sizes.items()} == {("a", True), ("b", False)}
    assert len(run.rollouts("validation")) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["grpo.max_generations_per_prompt=3"], "is below num_generations_per_prompt"),
        ([GROWING, "policy.train_global_batch_size=12"], "needs fixed groups"),
        (["grpo.success_reward=2"], "no effect without max_generations_per_prompt"),
        ([GROWING, "env.main={reward: null, group_reward: 'rewards.py:noise'}"], "where whole groups are scored"),
    ],
)
def test_growth_takes_effect_or_is_refused(project, overrides, message):
    with pytest.raises(ConfigError, match=message):
        project.train(*overrides)
