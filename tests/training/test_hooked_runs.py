"""GRPO written as hooks, and a custom loss in whole runs."""

from functools import partial

import psutil
import pytest
import yaml
from transformers import AutoModelForCausalLM

import ramet
from ramet import ConfigError, RunError
from ramet.commands.check import check
from support import vllm
from support.models import flat, relative_error
from support.project import Run
from support.sharded import SMOOTH, TWO_RANKS

GRPO = """
    import numpy as np
    import torch

    def scaled(group, low, high):
        return [low + (high - low) * min(max(rollout.reward, 0), 1) for rollout in group.rollouts]

    def leave_one_out(group):
        rewards = np.array([rollout.reward for rollout in group.rollouts])
        baselines = (rewards.sum() - rewards) / (len(rewards) - 1)
        advantages = (rewards - baselines) / (rewards.std(ddof=1) + 1e-6)
        return [[advantage] * len(rollout.token_ids) for advantage, rollout in zip(advantages, group.rollouts)]

    def clipped(inputs, epsilon):
        ratio = (inputs.logprobs - inputs.prev_logprobs).exp()
        return -torch.minimum(ratio * inputs.advantages, ratio.clamp(1 - epsilon, 1 + epsilon) * inputs.advantages)

    def marked(group):
        return [7.0 if group.row["id"] == 4 and index == 1 else 1.0 for index in range(len(group.rollouts))]

    def faulty(inputs):
        return inputs.logprobs / (inputs.advantages - 7)

    def stale(inputs):
        with open("gaps", "a") as file:
            print((inputs.prev_logprobs - inputs.sampler_logprobs).abs().max().item(), file=file)
        return -inputs.advantages * inputs.logprobs
"""
COMMON = [
    SMOOTH,
    "policy={train_global_batch_size: 6, passes_per_batch: 2, micro_batch_tokens: 64}",
    "loss_fn={reference_policy_kl_penalty: 0.1, entropy_coef: 0.01}",
]
BUILT_IN = [
    "shaping.reward_scaling={target_min: -1, target_max: 3}",
    "loss_fn={ratio_clip_min: 0.05, ratio_clip_max: 0.05}",
]
HOOKED = [
    "shaping.custom=[{name: 'grpo.py:scaled', args: {low: -1, high: 3}}]",
    "grpo.adv_estimator.name=grpo.py:leave_one_out",
    "loss_fn={custom: 'grpo.py:clipped', args: {epsilon: 0.05}}",
]
FAULTY = ["grpo.adv_estimator.name=grpo.py:marked", "data.shuffle=false", "checkpointing.save_period=1"]
FAULT = r"Row 4 of train\.jsonl: the hook faulty of loss_fn\.custom returned a NaN or an infinite loss"


@pytest.fixture
def project(project):
    project.write("grpo.py", GRPO)
    project.score_in_process()
    return project


@pytest.mark.parametrize("mesh", [[], pytest.param([TWO_RANKS], marks=pytest.mark.slow)], ids=["one", "two ranks"])
def test_grpo_written_as_hooks_gives_the_built_in_weights(project, mesh):
    built_in, hooked = project.train("run_dir=built-in", *COMMON, *BUILT_IN), project.train(*COMMON, *HOOKED, *mesh)
    assert min(built_in.column("clip_fraction")) > 0.1
    for name in ("shaped_reward", "loss", "entropy", "grad_norm"):
        assert hooked.column(name) == pytest.approx(built_in.column(name), rel=1e-3)
    start, found, expected = (
        flat(AutoModelForCausalLM.from_pretrained(folder).parameters())
        for folder in (project.model_dir, *(run.path / "checkpoints/step_2/model" for run in (hooked, built_in)))
    )
    assert relative_error(found - start, expected - start) < 1e-3


@pytest.mark.slow
def test_a_fault_of_the_loss_names_the_row_and_the_run_resumes_from_its_checkpoint(project):
    with pytest.raises(RunError, match=FAULT):
        project.train(*FAULTY, "loss_fn.custom=grpo.py:faulty")
    assert project.run.checkpoints() == ["step_1"]
    project.write("grpo.py", GRPO.replace("- 7", "+ 7"))
    run = project.train(*FAULTY, "loss_fn.custom=grpo.py:faulty")
    assert run.outcomes() == ["trained"] * 6 and "grpo.py has changed" in run.log()


@pytest.mark.slow
def test_a_rank_finds_a_module_on_the_runs_path_and_its_fault_names_the_row(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("library/losses_on_ranks.py", GRPO).parent)
    with pytest.raises(RunError, match=FAULT):
        project.train(*FAULTY, TWO_RANKS, "loss_fn.custom=losses_on_ranks:faulty")
    assert project.run.checkpoints() == ["step_1"] and "goes back" not in project.run.log()
    assert not psutil.Process().children()


@pytest.mark.slow
def test_under_staleness_on_vllm_the_loss_sees_the_samplers_own_logprobs(project, model_dir):
    with vllm.StandIn(model_dir) as server:
        generation = {"backend": "vllm_http", "max_new_tokens": 4, "vllm_cfg": {"urls": [server.url]}}
        policy = {"model_name": str(model_dir), "device": "cpu", "optimizer": {"lr": 0.01}, "generation": generation}
        project.configure(policy=policy)
        run = project.train("loss_fn.custom=grpo.py:stale", "grpo={max_trajectory_age_steps: 1, max_num_steps: 3}")
    gaps = list(map(float, (project.path / "gaps").read_text().split()))
    assert len(gaps) == len(run.rollouts()) == 36 and max(run.column("max_trajectory_age")) == 1
    assert max(gaps[:12]) < 1e-3 and max(gaps[12:]) > 0.01


@pytest.mark.slow
def test_check_runs_the_loss(project):
    project.write("broken.py", "def loss(inputs): return inputs.logprobs.mean()")
    with pytest.raises(RunError, match=r"Row \d+ of train\.jsonl: the hook loss of loss_fn\.custom returned a tensor"):
        check(project.config, ["loss_fn.custom=broken.py:loss"], static=False)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        ("custom: 'grpo.py:cliped'", "loss_fn.custom: .*does not exist; the nearest name is clipped"),
        ("custom: 'grpo.py:clipped'", r"clipped cannot be called with \(inputs\).*'epsilon'"),
        ("custom: 'grpo.py:faulty', ratio_clip_max: 0.3", "ratio_clip_max: has no effect with a custom loss"),
        ("args: {epsilon: 1}", "args: has no effect without custom"),
        ("fixed_length: 8, token_level_loss: false", "token_level_loss: has no effect with fixed_length"),
    ],
)
def test_a_wrong_loss_is_refused_before_a_model_loads(project, loss, words):
    with pytest.raises(ConfigError, match=words):
        check(project.config, [f"loss_fn={{{loss}}}"], static=True)


@pytest.mark.slow
def test_objects_serve_as_hooks(project):
    class InTurn:
        def start(self, rows, seed):
            self.next = 4

        def next_rows(self, count):
            self.next += count
            return range(self.next - count, self.next)

        def observe(self, index, group):
            observed.append(index)

        def state_dict(self):
            return {"next": self.next}

        def load_state_dict(self, state):
            self.next = state["next"]

    observed, config = [], yaml.safe_load(project.config.read_text())
    config["data"]["sampler"] = InTurn()
    config["env"]["main"]["reward"] = lambda answer, row: 1
    config["shaping"] = {"custom": [lambda group: [0, 1, 2, 3], lambda group: [2 * r.reward for r in group.rollouts]]}
    config["grpo"]["adv_estimator"] = {"name": lambda group: [each.reward - 1 for each in group.rollouts]}
    config["loss_fn"] = {"custom": partial(lambda inputs, value: 0 * inputs.logprobs + value, value=2.5)}
    ramet.train(config, "grpo.max_num_steps=1", quiet=True)
    run = Run(ramet.train(config, quiet=True).run_dir)
    assert observed == [4, 5, 6, 7, 8, 9] and run.column("loss") == pytest.approx([2.5, 2.5])
    assert [line["advantage"] for line in run.rollouts()] == [-1, 1, 3, 5] * 6
    assert list(run.rollouts()[3]["shaping"].values()) == [2, 3]
