"""TRL's side of `step_time.py`, run in TRL's own interpreter. Writes the same `metrics.jsonl` as a Ramet run."""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset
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
            with self.path.open("a") as file:
                print(json.dumps(line), file=file)


def reward(completions, **_) -> list[float]:
    return [hashed(completion[0]["content"], {}) for completion in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("device")
    parser.add_argument("rows", type=Path)
    parser.add_argument("max_new_tokens", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("run_dir", type=Path)
    options = parser.parse_args()

    rows = map(json.loads, options.rows.read_text(encoding="utf-8").splitlines())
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
        learning_rate=1e-6,
        max_steps=options.steps,
        shuffle_dataset=False,
        seed=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=options.model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": row["responses_create_params"]["input"]} for row in rows]),
        callbacks=[Timer(options.run_dir / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main()
