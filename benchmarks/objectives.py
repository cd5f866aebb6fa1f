"""Steps of SFT and of distillation, in Ramet and then in TRL. The method is in docs/speed.md."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import yaml
from runs import HERE, MAX_NEW_TOKENS, MODEL, WORKLOADS, Run, measure, train

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
STEPS, SFT_BATCH, DISTILLATION_BATCH = 3, 16, 32
WORDS = ("time", "year", "people", "way", "day", "thing", "life", "child", "world", "school", "state", "group")
COLUMNS = ("Workload", "Tokens, and distinct ones", "Ramet", "TRL", "Speed-up", "Memory against TRL")


def conversations(shared_words: int) -> list[dict]:
    """All of one length, so that TRL pads nothing. Each word is one token."""
    generator = random.Random(0)

    def message(role: str, words: int) -> dict:
        return {"role": role, "content": " ".join(generator.choices(WORDS, k=words))}

    shared = message("system", shared_words)
    return [
        {
            "prompt": [shared if shared_words else message("system", 16), message("user", 32)],
            "completion": [message("assistant", 64)],
        }
        for _ in range(STEPS * SFT_BATCH)
    ]


def train_with(folder: Path, rows: Path, environment: dict, policy: dict, **grpo: int) -> Run:
    config = {
        "policy": {"model_name": MODEL, "device": "cpu", "optimizer": {"lr": 1e-6}, **policy},
        "data": {"train": str(rows), "shuffle": False},
        "env": {"main": environment},
        "grpo": {"max_num_steps": STEPS, "max_num_epochs": None, **grpo},
        "checkpointing": {"enabled": False},
    }
    folder.with_suffix(".yaml").write_text(yaml.safe_dump(config))
    return train(folder, config=folder.with_suffix(".yaml"))


def train_trl(python: str, folder: Path, *arguments: object) -> Run:
    return measure([python, HERE / "trl_objectives.py", folder, MODEL, *arguments], folder)


def sft(shared_words: int, python: str, scratch: Path) -> tuple[Run, Run]:
    rows = scratch / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in conversations(shared_words)))
    ramet = train_with(scratch / "ramet", rows, {"type": "sft"}, {}, num_prompts_per_step=SFT_BATCH)
    return ramet, train_trl(python, scratch / "trl", rows, SFT_BATCH, STEPS)


def distillation(rollouts: int, python: str, scratch: Path) -> tuple[Run, Run]:
    rows, new_tokens = WORKLOADS / "long-prompt.jsonl", MAX_NEW_TOKENS["long-prompt"]
    sizes = {"num_prompts_per_step": DISTILLATION_BATCH // rollouts, "num_generations_per_prompt": rollouts}
    policy = {"generation": {"max_new_tokens": new_tokens}}
    ramet = train_with(scratch / "ramet", rows, {"teacher": {"model_name": TEACHER}}, policy, **sizes)
    own = ["--teacher", TEACHER, "--rollouts", rollouts, "--max-new-tokens", new_tokens]
    return ramet, train_trl(python, scratch / "trl", rows, DISTILLATION_BATCH, STEPS, *own)


COMPARISONS = {
    "sft-unshared": (sft, 0),
    "sft-shared": (sft, 512),
    "distillation": (distillation, 8),
    "distillation-single": (distillation, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="an interpreter that has TRL")
    parser.add_argument("--workloads", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    options = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |", "|---" * len(COLUMNS) + "|", sep="\n")
    for name in options.workloads:
        compare, size = COMPARISONS[name]
        with tempfile.TemporaryDirectory() as scratch:
            ramet, trl = compare(size, options.trl_python, Path(scratch))
            tokens = f"{ramet.median('total_num_tokens'):,.0f}, {ramet.median('num_learner_tokens'):,.0f}"
            ratios = (
                f"{trl.median('seconds') / ramet.median('seconds'):.1f} times | {ramet.peak_gib / trl.peak_gib:.0%}"
            )
            print(f"| `{name}` | {tokens} | {ramet} | {trl} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
