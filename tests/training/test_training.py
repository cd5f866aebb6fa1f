"""Whole runs on a tiny model: what they learn, and what they record."""

import asyncio
from statistics import fmean

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import ramet
from support.models import END, END_OF_TURN, START, TEMPLATE, plain_logprobs, tiny_module, tiny_tokenizer
from support.project import weights_in

LETTERS = (
    "import re\ndef custom(answer, row):\n  return {'letters': len(re.findall('[a-zA-Z]', answer)) / 4, 'none': 0}"
)
KL = "loss_fn.reference_policy_kl_penalty=0.01"
MODES = {
    "grpo": [],
    "mean baseline": ["grpo.adv_estimator={use_leave_one_out_baseline: false, normalize_rewards: false}"],
    "gdpo": ["grpo.adv_estimator={name: gdpo, reward_weights: {letters: 2, none: 1}}"],
    "reinforce++": ["grpo.adv_estimator.name=reinforce_plus_plus", KL, "loss_fn.use_kl_in_reward=true"],
    "dapo": ["grpo.use_dynamic_sampling=true", "loss_fn={ratio_clip_max: 0.28, ratio_clip_c: 3}"],
    "gspo": ["loss_fn={sequence_level_importance_ratios: true, token_level_loss: false}", "policy.passes_per_batch=2"],
    "cispo": ["loss_fn.use_cispo=true", "policy.train_global_batch_size=16"],
    "kl, top-p": [KL, "policy.generation={top_p: 0.9, temperature: 0.8}", "policy.activation_checkpointing=true"],
    "corrected": [
        "loss_fn={use_importance_sampling_correction: true, truncated_importance_sampling_type: tis}",
        "loss_fn.truncated_importance_sampling_ratio=2",
        "grpo.seq_logprob_error_threshold=1.5",
    ],
    "free-running": ["deterministic=false"],
    "lag": ["grpo.max_trajectory_age_steps=2"],
    "lag, dapo": ["grpo={max_trajectory_age_steps: 1, use_dynamic_sampling: true}"],
    "lora": ["policy.lora.target_modules=[v_proj, lm_head]"],
    "bfloat16": ["policy.precision=bfloat16"],
}
SLOW_MODES = {"mean baseline", "gdpo", "gspo", "cispo", "free-running", "lag, dapo"}


@pytest.mark.parametrize(
    "mode", [pytest.param(mode, marks=[pytest.mark.slow] if mode in SLOW_MODES else []) for mode in MODES]
)
def test_the_model_learns_and_every_prompt_is_accounted_for(project, mode, device):
    project.use(LETTERS)
    run = project.train(
        f"policy={{device: {device}, precision: float32, optimizer: {{lr: 1.0e-2}}}}",
        "grpo={max_num_steps: 12, max_num_epochs: null, num_prompts_per_step: 4, num_generations_per_prompt: 8}",
        *MODES[mode],
    )
    rewards = run.column("reward")
    assert run.column("step") == list(range(1, 13))
    # With a lag, timing decides the run, and the last rewards are those of older weights.
    assert max(rewards[-4:]) > rewards[0] + 0.1 if mode.startswith("lag") else fmean(rewards[-2:]) > rewards[0] + 0.25
    fresh = [line["token_mult_prob_error"] for line in run.metrics() if not line["max_trajectory_age"]]
    assert max(fresh) < (1.05 if mode == "bfloat16" else 1.001) and (len(fresh) == 12) != mode.startswith("lag")

    ledger = run.accounted()
    assert sorted(line["row_index"] for line in ledger if line["epoch"] == 1) == list(range(12))
    assert len(run.rollouts()) == 8 * len(ledger) == sum(run.column("num_rollouts"))


def test_the_run_folder_tells_the_truth(project):
    result = ramet.train(project.config, ["checkpointing.save_period=1"], quiet=True)
    run = project.run
    assert (result.run_dir, result.steps, result.model_dir) == (run.path, 2, run.path / "checkpoints/step_2/model")
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (config["format_version"], config["seed"], config["grpo"]["max_num_steps"]) == (2, 42, 2)

    module = AutoModelForCausalLM.from_pretrained(run.path / "checkpoints/step_1/model")
    tokenizer = AutoTokenizer.from_pretrained(run.path / "checkpoints/step_1/model")
    assert tokenizer.chat_template == TEMPLATE and module.generation_config.eos_token_id == [END, END_OF_TURN]
    second_step = [line for line in run.rollouts() if line["step"] == 2]
    assert run.column("reward")[1] == pytest.approx(fmean(line["reward"] for line in second_step))
    for line in second_step:
        (turn,) = line["turns"]
        assert line["row"] == {"prompt": f"Row {line['row_index']}", "id": line["row_index"]}
        assert tokenizer.decode(turn["prompt_ids"]) == f"<s><turn>u:{line['row']['prompt']}<end><turn>a:"
        assert line["messages"][-1]["content"] == tokenizer.decode(turn["token_ids"], skip_special_tokens=True)
        expected = plain_logprobs(module, turn["prompt_ids"], turn["token_ids"]).tolist()
        assert turn["logprobs"] == pytest.approx(expected, abs=1e-4) and set(turn["versions"]) == {1}


def test_a_seed_decides_a_run(project):
    first, again, other = (project.train(f"run_dir={name}", f"seed={seed}") for name, seed in ["a1", "b1", "c2"])
    assert first.without_timing() == again.without_timing() and torch.equal(first.weights(2), again.weights(2))
    assert [line["answer"] for line in first.rollouts()] != [line["answer"] for line in other.rollouts()]


def test_sharing_prefixes_changes_only_the_work(project):
    tree, plain = project.train("run_dir=tree"), project.train("run_dir=plain", "policy.share_prefixes=false")
    assert [line["answer"] for line in tree.rollouts()] == [line["answer"] for line in plain.rollouts()]
    assert tree.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=1e-3)
    assert 3 * sum(tree.column("num_learner_tokens")) < sum(plain.column("num_learner_tokens"))


@pytest.mark.parametrize("architecture", ["qwen3-moe", "gpt2", "half-sliding", "recurrent"])
def test_other_architectures_train(project, architecture):
    tiny_module(architecture).save_pretrained(project.path / "model")
    tiny_tokenizer().save_pretrained(project.path / "model")
    run = project.train("policy.model_name=model", "policy.max_total_sequence_length=64")
    assert max(run.column("token_mult_prob_error")) < 1.001
    assert not torch.equal(run.weights(2), weights_in(project.path / "model"))


def test_stopping_is_learned_although_the_pad_token_is_an_end_token(project):
    """Failure mode 5."""
    project.use(
        """
        import ramet

        class custom(ramet.Environment):
            def score(self, episode):
                return not episode.truncated
        """,
        "type",
    )
    run = project.train(
        "policy={optimizer: {lr: 1.0e-2}, generation: {max_new_tokens: 8}}",
        "grpo={max_num_steps: 15, max_num_epochs: null, num_generations_per_prompt: 16}",
    )
    assert run.column("truncation_rate")[0] > 0.8 and run.column("truncation_rate")[-1] < 0.2
    finished = [line["turns"][0] for line in run.rollouts() if not line["truncated"]]
    assert {turn["token_ids"][-1] for turn in finished} == {END, END_OF_TURN}


def test_prompt_settings_hold_per_environment_in_training_and_evaluation(project):
    """Failure mode 4."""
    project.write_rows("train.jsonl", [{"prompt": "Hi", "task_source": name} for name in ("main", "think", "plain")])
    overrides = [
        "policy={max_total_sequence_length: 20, generation: {max_new_tokens: null}}",
        "policy.tokenizer.chat_template_kwargs.enable_thinking=false",
        "env.think={reward: 'rewards.py:noise', chat_template_kwargs: {enable_thinking: true}}",
        "env.plain={reward: 'rewards.py:noise', use_chat_template: false, max_total_sequence_length: 9}",
    ]
    trained = project.train(*overrides, "data.validation=train.jsonl", "grpo.val_at_end=true")
    evaluated = project.evaluate(*overrides, "run_dir=evaluation")
    tokenizer = tiny_tokenizer()
    for lines in (trained.rollouts(), trained.rollouts("validation"), evaluated.rollouts("validation")):
        turns = [(line["env"], line["turns"][0]) for line in lines if line["truncated"]]
        found = {(env, tokenizer.decode(t["prompt_ids"]), len(t["prompt_ids"] + t["token_ids"])) for env, t in turns}
        assert found == {
            ("main", "<s><turn>u:Hi<end><turn>a:[brief]", 20),
            ("think", "<s><turn>u:Hi<end><turn>a:", 20),
            ("plain", "<s>Hi", 9),
        }
        assert all(turn["prompt_ids"].count(START) == 1 for _, turn in turns)


def test_an_environment_gets_its_arguments_plays_several_turns_and_is_closed(project):
    project.use(
        """
        from pathlib import Path
        import ramet

        class custom(ramet.Environment):
            def __init__(self, turns):
                self.turns = turns

            async def rollout(self, episode):
                for _ in range(self.turns):
                    await episode.generate()
                    episode.messages.append({"role": "user", "content": "Again"})

            async def score(self, episode):
                return ramet.Score(len(episode.answer.encode()), metrics={"messages": len(episode.messages)})

            async def close(self):
                Path("closed").touch()
        """,
        "type",
    )
    run = project.train("env.main.args.turns=3")
    assert run.column("turns_per_sample/mean") == [3, 3] and run.column("env/main/metric/messages") == [7, 7]
    assert max(run.column("token_mult_prob_error")) < 1.001 and (project.path / "closed").exists()


def test_the_run_ends_with_the_data(project):
    run = project.train("grpo={max_num_steps: 50, num_prompts_per_step: 5}")
    assert [line["step"] for line in run.ledger()] == [1] * 5 + [2] * 5 + [3] * 2
    assert run.checkpoints() == ["step_3"] and "The data ends after 3 steps" in run.log()


def test_training_works_inside_a_running_event_loop_and_from_a_mapping(project):
    async def notebook():
        return ramet.train(yaml.safe_load(project.config.read_text()) | {"run_dir": None}, quiet=True)

    result = asyncio.run(notebook())
    assert result.steps == 2 and result.run_dir.parent == project.path / "runs"
