"""Sampling goes on while the learner trains."""

import asyncio
from collections import Counter

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from ramet import ConfigError, RunError
from ramet.engines.local.copy import SeparateEngine
from ramet.model.policy import Policy
from ramet.report.commentary import Commentary
from ramet.runs.saved_rollouts import completion_of
from support.engines import engine_for, generate, request, script_replies
from support.models import plain_logprobs, tiny_policy

LAG = "grpo={max_trajectory_age_steps: 2, max_num_steps: 6, max_num_epochs: null}"

TWO_TURNS = """
import asyncio, pathlib, ramet
from rewards import noise

class custom(ramet.Environment):
    async def respond(self, episode):
        if len(episode.messages) == 2:
            # The second turn of this row comes after a weight update.
            while episode.row["id"] == 7 and not pathlib.Path("run/metrics.jsonl").exists():
                await asyncio.sleep(0.01)
            return "Again"

    def score(self, episode):
        return noise(episode.answer, episode.row)
"""


@pytest.mark.parametrize("own_process", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["thread", "process"])
def test_each_token_has_the_version_and_the_probability_that_sampled_it(project, device, own_process):
    """Failure mode 22."""
    project.use(TWO_TURNS, "type")
    run = project.train(
        LAG,
        "data={shuffle: false, validation: held-out.jsonl}",
        "grpo={val_period: 2, straggler_factor: null}",
        "checkpointing={save_period: 1, keep_top_k: null}",
        f"policy.generation.stop_token_ids={list(range(200, 260))}",  # Only a turn that ends gets a second one.
        f"policy={{precision: float32, generation: {{device: {device}, own_process: {own_process}}}}}",
    )
    folders = [project.model_dir, *(run.path / f"checkpoints/step_{step}/model" for step in range(1, 7))]
    modules, spanning = list(map(AutoModelForCausalLM.from_pretrained, folders)), 0
    for line in run.rollouts() + run.rollouts("validation"):
        versions = {version for turn in line["turns"] for version in turn["versions"]}
        allowed = range(line["step"] - 3, line["step"]) if line["split"] == "train" else [line["step"]]
        assert versions <= set(allowed)
        spanning += len(versions) > 1
        for turn in completion_of(line).turns:
            plain = {v: plain_logprobs(modules[v], turn.prompt_ids, turn.token_ids) for v in set(turn.versions)}
            assert turn.logprobs == pytest.approx([plain[v][n].item() for n, v in enumerate(turn.versions)], abs=1e-3)
    assert spanning and max(run.column("max_trajectory_age")) == 2
    assert [line["outcome"] for line in run.accounted()] == ["trained"] * 18 and not psutil.Process().children()


def test_an_update_in_the_middle_of_a_turn(device):
    """Failure mode 22."""
    learner, other = tiny_policy(device=device), tiny_policy(device=device, scale=0.1)
    engine = SeparateEngine(receiver := engine_for(tiny_policy(device=device)), learner)

    async def main():
        async with engine.updating(0):
            pass
        running = asyncio.create_task(engine.generate(request([5, 6, 7], 200)))
        async with engine.updating(1):
            learner.load(other.weights())
            while receiver.computed_tokens < 6:  # It samples on, with the old weights.
                await asyncio.sleep(0)
        return await running, await engine.generate(request([5, 6, 7, 8]))

    spanning, later = asyncio.run(main())
    assert set(spanning.versions) == {0, 1} and sorted(spanning.versions) == list(spanning.versions)
    (cold,) = generate(engine_for(other), [request([5, 6, 7, 8])])
    assert later.token_ids == cold.token_ids and later.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


def test_an_update_that_is_lost_stops_the_run(project, monkeypatch):
    """Failure mode 23."""
    monkeypatch.setattr(Policy, "load", lambda self, weights: None)
    with pytest.raises(RunError, match="does not hold the learner's weights of version 1"):
        project.train(LAG)


def test_a_sampler_with_other_probabilities_raises_an_alarm(project, monkeypatch):
    """Failure mode 23."""
    script_replies(monkeypatch, ["a", "b"])
    assert "Sampler and learner disagree" in project.train(LAG).log()


@pytest.mark.parametrize(("gaps", "alarm"), [([9, 9, 1.5, 9], False), ([1.5, 3, 3, 3], True)])
def test_with_old_tokens_only_a_gap_that_lasts_does(caplog, gaps, alarm):
    commentary = Commentary({})
    for step, gap in enumerate(gaps, 1):
        commentary.hear({"split": "train", "step": step, "token_mult_prob_error": gap, "max_trajectory_age": 2})
    assert ("too far off-policy" in caplog.text) == alarm


def test_the_correction_turns_itself_on(project):
    clamped = "loss_fn={truncated_importance_sampling_type: tis, truncated_importance_sampling_ratio: 1.0e-9}"
    assert 0 < max(project.train(LAG, clamped).column("grad_norm")) < 1e-6


def test_a_copy_of_the_weights_changes_no_bit_without_a_lag(project):
    shared, copied = project.train("run_dir=shared"), project.train("policy.generation.device=cpu")
    assert copied.without_timing() == shared.without_timing() and torch.equal(copied.weights(2), shared.weights(2))


@pytest.mark.slow
def test_a_sampler_that_dies_ends_the_run_at_once_with_a_checkpoint(project):
    """Failure mode 25."""
    project.use(
        """
        import pathlib, psutil
        from rewards import noise

        def custom(answer, row):
            if pathlib.Path("run/metrics.jsonl").exists() and row["id"] == 9:
                keeper, run, *_ = psutil.Process().parents()
                for child in set(run.children()) - {keeper}:
                    child.kill()
            return noise(answer, row)
        """
    )
    with pytest.raises(RunError, match="the sampler's process has died"):
        project.train(LAG, "policy.generation.own_process=true", "data.shuffle=false", "grpo.max_num_steps=999")
    assert project.run.checkpoints() == [f"step_{project.run.column('step')[-1]}"] and project.run.accounted()


@pytest.mark.parametrize(("epochs", "steps"), [(1, 4), ("null", 50)])
@pytest.mark.slow
def test_the_end_of_the_data_starts_an_epoch_or_ends_the_run(project, epochs, steps):
    """Failure mode 25."""
    project.write_rows("train.jsonl", [{"prompt": str(index)} for index in range(10)])
    run = project.train(LAG, f"grpo={{max_num_steps: 50, max_num_epochs: {epochs}}}")
    assert run.column("step")[-1] == steps
    assert Counter(line["row_index"] for line in run.accounted()) == dict.fromkeys(range(10), 1 if epochs == 1 else 15)


def test_a_slow_environment_keeps_its_share_and_its_own_metrics(project):
    """Failure mode 27."""
    project.write(
        "timed.py",
        """
        import asyncio

        async def reward(answer, row, seconds, level):
            await asyncio.sleep(seconds)
            return level + sum(answer.encode()) % 97 / 9700
        """,
    )
    kinds = {"fast": {"seconds": 0.01, "level": 0.9}, "slow": {"seconds": 0.2, "level": 0.1}}
    project.configure(
        env={name: {"reward": "timed.py:reward", "args": args} for name, args in kinds.items()},
        data={"train": [{"path": "train.jsonl", "env": name, "weight": 1} for name in kinds]},
    )
    run = project.train(LAG, "grpo={num_prompts_per_step: 4, max_num_steps: 12, straggler_factor: null}")
    for end in range(4, 49, 4):
        assert abs(Counter(line["env"] for line in run.accounted()[:end])["slow"] - end / 2) <= 4
    for name, args in kinds.items():
        assert sum(line.get(f"env/{name}/prompts/trained", 0) for line in run.metrics()) == 24
        means = [line[key] for line in run.metrics() if (key := f"env/{name}/reward") in line]
        assert means == pytest.approx([args["level"]] * len(means), abs=0.01)


def test_a_straggler_holds_up_no_step_and_is_trained_later(project):
    project.use(
        """
        import asyncio
        from rewards import noise

        calls = []

        async def custom(answer, row):
            if row["id"] == 1 and not calls:
                calls.append(row)
                await asyncio.Event().wait()
            return noise(answer, row)
        """
    )
    run = project.train(LAG, "data.shuffle=false")
    (straggler,) = (line for line in run.accounted() if line["group_id"] == "train-1")
    assert straggler["outcome"] == "trained" and straggler["step"] > 3 and max(run.column("max_trajectory_age")) <= 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("deterministic=true", "deterministic: cannot be true with grpo.max_trajectory_age_steps above 0"),
        (
            "loss_fn.use_importance_sampling_correction=false",
            "cannot be false with grpo.max_trajectory_age_steps",
        ),
        ("grpo={use_dynamic_sampling: true, batch_multiplier: 2}", "batch_multiplier: has no effect in off-policy"),
        ("policy.generation.device=cuda:99", "there is no device cuda:99"),
    ],
)
def test_what_cannot_hold_with_a_lag_is_refused(project, override, message):
    with pytest.raises(ConfigError, match=message):
        project.train(LAG, override)
