"""TRL's side of a comparison, run in TRL's own interpreter. Writes the same `metrics.jsonl` as a Ramet run."""

import argparse
import json
import runpy
import time
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from runs import read_lines
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads.rewards import hashed

PROMPTS, ROLLOUTS, MICRO_BATCH = 4, 8, 8


class Timer(TrainerCallback):
    """A step of TRL's begins before it samples and ends after the update."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_step_begin(self, *_, **__) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started

    def on_log(self, *_, logs, **__) -> None:
        if "completions/mean_length" in logs:
            line = {"seconds": self.seconds, "gen_tokens_per_sample/mean": logs["completions/mean_length"]}
            if torch.cuda.is_initialized():
                line["max_gpu_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
            append(self.path, {"split": "train", **line})


class Validation(TrainerCallback):
    """Greedy, as Ramet's is. It ends the run at the goal."""

    def __init__(self, path: Path, new_tokens: int, score, rows: str, period: str, goal: str) -> None:
        self.path, self.new_tokens, self.score, self.rows = path, new_tokens, score, read_lines(Path(rows))
        self.period, self.goal = int(period), float(goal)

    def on_step_end(self, _, state, control, *, model, processing_class, **__) -> None:
        if state.global_step % self.period:
            return
        tokenizer, rewards = processing_class, []
        for rows in (self.rows[start : start + 16] for start in range(0, len(self.rows), 16)):
            texts = tokenizer.apply_chat_template(list(map(chat_of, rows)), add_generation_prompt=True, tokenize=False)
            batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
            ids = model.generate(**batch, max_new_tokens=self.new_tokens, do_sample=False, use_cache=True)
            answers = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
            rewards += map(self.score, answers, rows)
        append(self.path, {"split": "validation", "step": state.global_step, "reward": fmean(rewards)})
        control.should_training_stop |= fmean(rewards) >= self.goal


def append(path: Path, line: dict) -> None:
    with path.open("a") as file:
        print(json.dumps(line), file=file)


def chat_of(row: dict) -> list[dict]:
    if "prompt" in row:
        return [{"role": "user", "content": row["prompt"]}]
    return row["responses_create_params"]["input"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("model")
    parser.add_argument("device")
    parser.add_argument("rows", type=Path)
    parser.add_argument("max_new_tokens", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("--learn", nargs=4, metavar=("REWARD", "ROWS", "PERIOD", "GOAL"), help="a task, validated so")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    score, metrics, validation = hashed, options.run_dir / "metrics.jsonl", []
    if options.learn:
        file, _, name = options.learn[0].rpartition(":")
        score = runpy.run_path(file)[name]
        validation = [Validation(metrics, options.max_new_tokens, score, *options.learn[1:])]

    def reward(completions, row, **_) -> list[float]:
        return [score(completion[0]["content"], each) for completion, each in zip(completions, row, strict=True)]

    config = GRPOConfig(
        output_dir=str(options.run_dir),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=options.device == "cpu",
        bf16=options.device != "cpu",
        gradient_checkpointing=False,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=PROMPTS * ROLLOUTS // MICRO_BATCH,
        num_generations=ROLLOUTS,
        max_completion_length=options.max_new_tokens,
        temperature=1.0,
        beta=0.0,
        learning_rate=1e-5 if options.learn else 1e-6,
        lr_scheduler_type="constant",
        max_steps=options.steps,
        shuffle_dataset=bool(options.learn),
        seed=options.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=options.model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": chat_of(row), "row": row} for row in read_lines(options.rows)]),
        callbacks=[Timer(metrics), *validation],
    ).train()


if __name__ == "__main__":
    main()
