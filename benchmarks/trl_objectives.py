"""TRL's side of `objectives.py`, run in TRL's own interpreter."""

import argparse
from pathlib import Path

from datasets import Dataset
from runs import read_lines
from trl import DistillationConfig, DistillationTrainer, SFTConfig, SFTTrainer
from trl_steps import MICRO_BATCH, Timer, append, chat_of


class StepTimer(Timer):
    def on_log(self, *_, logs, **__) -> None:
        if "loss" in logs:
            append(self.path, {"split": "train", "seconds": self.seconds, "loss": logs["loss"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument("batch", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("--teacher")
    parser.add_argument("--rollouts", type=int, default=1)
    parser.add_argument("--max-new-tokens", type=int)
    options = parser.parse_args()
    rows, timer = read_lines(options.rows), StepTimer(options.run_dir / "metrics.jsonl")
    common = {
        "output_dir": str(options.run_dir),
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": options.batch // MICRO_BATCH,
        "learning_rate": 1e-6,
        "lr_scheduler_type": "constant",
        "max_steps": options.steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if options.teacher:
        config = DistillationConfig(
            teacher_model_init_kwargs={"dtype": "float32"},
            max_completion_length=options.max_new_tokens,
            shuffle_dataset=False,
            **common,
        )
        prompts = Dataset.from_list([{"prompt": chat_of(row)} for row in rows for _ in range(options.rollouts)])
        trainer = DistillationTrainer(
            options.model, options.teacher, args=config, train_dataset=prompts, callbacks=[timer]
        )
    else:
        config = SFTConfig(max_length=None, train_sampling_strategy="sequential", **common)
        trainer = SFTTrainer(model=options.model, args=config, train_dataset=Dataset.from_list(rows), callbacks=[timer])
    trainer.train()


if __name__ == "__main__":
    main()
