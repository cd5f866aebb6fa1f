"""One data set and its reward functions, trained by Ramet and then, on the same rollouts, by the real TRL."""

import json

import pytest

from support.classifiers import save_classifier
from support.models import END, relative_error
from support.project import Run, weights_in
from support.trl import needs_trl, run_with_trl

pytestmark = [pytest.mark.slow, needs_trl]

TASK = """
from functools import partial

from datasets import Dataset
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

def load(conversational):
    def prompt(row):
        text = f"Write {row['letter']}"
        chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": text}]
        return {"prompt": chat if conversational else text}

    return Dataset.from_dict({"letter": list("abcdefghijkl"), "task": ["near", "any"] * 6}).map(prompt)

def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]

def nearness(completions, letter, task, **kwargs):
    gaps = [min((abs(ord(c) - ord(l)) for c in text_of(each)), default=99) for each, l in zip(completions, letter)]
    return [1 / (1 + gap) if kind == "near" else None for gap, kind in zip(gaps, task)]

async def scheduled(prompts, completions, trainer_state, log_metric, **kwargs):
    progress = trainer_state.global_step / trainer_state.max_steps
    log_metric("progress", progress)
    return [progress * (len(str(p)) + sum(text_of(c).encode())) % 3 for p, c in zip(prompts, completions)]

def share(completions, test, **kwargs):
    return [sum(map(test, text_of(each))) / 8 for each in completions]

reward_funcs = [
    nearness,
    scheduled,
    partial(share, test=str.isascii),
    get_repetition_penalty_reward(ngram_size=1),
    get_soft_overlong_punishment(max_completion_len=8, soft_punish_cache=4),
]
reward_weights = [2.0, 0.5, 1.0, 0.3, 0.2]
"""

SCRIPT = """
import json, sys
from pathlib import Path

from trl import GRPOConfig, GRPOTrainer

import ramet
from task import load, reward_funcs, reward_weights

model, ranker = sys.argv[1:]

def with_ramet(name, dataset, conversational):
    rewards = {"reward_funcs": reward_funcs, "reward_weights": reward_weights}
    if conversational:
        rewards["reward_model"] = {"model_name": ranker, "weight": 0.5, "device": "cpu"}
    policy = {
        "model_name": model,
        "device": "cpu",
        "tokenizer": {"use_chat_template": conversational},
        "optimizer": {"lr": 1e-3, "weight_decay": 0.0},
        "scheduler": {"name": "linear"},
        # Every special token ends a reply, since TRL would hide one inside it from the reward model.
        "generation": {"max_new_tokens": 8, "parse_reasoning": False, "stop_token_ids": [0, 1, 2, 3]},
    }
    grpo = {
        "num_prompts_per_step": 3,
        "num_generations_per_prompt": 4,
        "max_num_epochs": 1,
        "adv_estimator": {"use_leave_one_out_baseline": False, "std_epsilon": 1e-4},
    }
    data = {"train": dataset, "shuffle": False}
    ramet.train({"run_dir": name, "policy": policy, "data": data, "env": {"task": rewards}, "grpo": grpo}, quiet=True)

def with_trl(name, dataset, conversational):
    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            saved = Path(name, "rollouts", f"train_{self.state.global_step + 1:06}.jsonl").read_bytes()
            turns = [json.loads(line)["turns"][0] for line in saved.splitlines()]
            assert prompt_ids == [turn["prompt_ids"] for turn in turns]
            return [turn["token_ids"] for turn in turns], None, None

    config = GRPOConfig(
        f"{name}-trl",
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        learning_rate=1e-3,
        max_completion_length=8,
        per_device_train_batch_size=12,
        num_generations=4,
        num_train_epochs=1,
        shuffle_dataset=False,
        reward_weights=reward_weights + [0.5] * conversational,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = Replaying(model, reward_funcs + [ranker] * conversational, config, dataset)
    trainer.train()
    trainer.save_model()
    Path(f"{name}.json").write_text(json.dumps(trainer.state.log_history[:-1]))

for name in ("chat", "text"):
    for train in (with_ramet, with_trl):
        train(name, load(name == "chat"), name == "chat")
"""


def test_trl_reaches_the_same_rewards_and_weights(project):
    save_classifier(project.path / "ranker", pad_token_id=END)
    project.write("task.py", TASK)
    run_with_trl(project.write("both.py", SCRIPT), project.model_dir, project.path / "ranker")
    start = weights_in(project.model_dir)
    for name in ("chat", "text"):
        run, logs = Run(project.path / name), json.loads((project.path / f"{name}.json").read_text())
        assert len(logs) == 4
        theirs = {"total_reward/mean": "reward", "metric/progress": "progress"}
        theirs |= {f"metric/{each}": f"rewards/{each}/mean" for each in ("nearness", "scheduled", "share")}
        for ours, key in theirs.items():
            assert run.column(ours) == pytest.approx([line[key] for line in logs], rel=1e-4, abs=1e-6)
        error = relative_error(run.weights(4) - start, weights_in(project.path / f"{name}-trl") - start)
        print(f"{name}: the changes of the weights differ by {error:.4%}")
        assert error < 0.002
