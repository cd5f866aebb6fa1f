"""How a run's time and memory grow when one thing is ten times as large, and how large trees fare on the real model."""

import argparse
import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import median

from hardware import arithmetic, tree_of
from random_model import write_random_model
from runs import MODEL, WORKLOADS, Run, train

from ramet.model.loading import load_skeleton

SMALL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 49152}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
WORDS = [" the", " city", " day", " train", " red", " house", " late", " river"]
"""Each is one token."""


@dataclass(frozen=True)
class Size:
    prompts: int = 4
    rollouts: int = 8
    prompt_tokens: int = 200
    turns: int = 1
    rows: int = 20_000
    steps: int = 3


def run_at(size: Size, folder: Path, *overrides: str, rewrite: bool = False, new_tokens: int = 32) -> Run:
    """The chat template adds about 30 tokens to a prompt, which all prompts share."""
    random, rows = Random(0), folder.with_suffix(".jsonl")
    with rows.open("w", encoding="utf-8") as file:
        for _ in range(size.rows):
            print(json.dumps({"prompt": "".join(random.choices(WORDS, k=size.prompt_tokens - 30))}), file=file)
    environment = {"type": f"{WORKLOADS / 'dialogue.py'}:Dialogue", "args": {"turns": size.turns, "rewrite": rewrite}}
    config = {
        "policy": {"model_name": MODEL, "device": "cpu", "generation": {"max_new_tokens": new_tokens}},
        "data": {"train": str(rows)},
        "env": {"dialogue": environment},
        "grpo": {"num_prompts_per_step": size.prompts, "num_generations_per_prompt": size.rollouts},
        "checkpointing": {"enabled": False},
    }
    (path := folder.with_suffix(".yaml")).write_text(json.dumps(config), encoding="utf-8")
    return train(folder, f"grpo.max_num_steps={size.steps}", *overrides, config=path)


def axes(scratch: Path) -> None:
    model = write_random_model("qwen3-0.6b", MODEL, scratch / "model", "cpu", **SMALL, **HEADS)
    module = load_skeleton(str(model))
    sizes = {"usual": Size()} | {name: replace(Size(), **{name: 10 * value}) for name, value in vars(Size()).items()}
    print("| Ten times the | Distinct tokens | Arithmetic | A step | Time | Peak memory |", "|---" * 6 + "|", sep="\n")
    for name, size in sizes.items():
        run = run_at(size, scratch / name, f"policy.model_name={model}")
        tree, seconds = tree_of(run.rollouts(size.steps)), median(line["seconds"] for line in run.lines()[-3:])
        work = arithmetic(module, tree)
        if name == "usual":
            usual_work, usual_seconds = work, seconds
        print(
            f"| {name} | {tree.tokens:,} | {work / usual_work:.1f} times | {seconds:.1f} s | "
            f"{seconds / usual_seconds:.1f} times | {run.peak_gib:.2f} GiB |",
            flush=True,
        )


def long_prompt(scratch: Path) -> None:
    run = run_at(Size(prompts=1, rollouts=16, prompt_tokens=4000, rows=2, steps=2), scratch / "long")
    print(
        f"A prompt of 4,000 tokens with 16 rollouts: {tree_of(run.rollouts(2)).tokens:,} distinct tokens, {run}",
        flush=True,
    )


def branching(scratch: Path) -> None:
    size = Size(prompts=1, turns=4, rows=2, steps=1)
    for share in ("true", "false"):
        run = run_at(size, scratch / share, f"policy.share_prefixes={share}", rewrite=True, new_tokens=16)
        phases = (f"{run.median(f'timing/{phase}'):.1f} s of {phase}" for phase in ("sampling", "learning"))
        tokens = f"{run.median('num_learner_tokens'):,} tokens"
        print(f"A branching history with share_prefixes: {share}", tokens, run, *phases, sep=", ", flush=True)


def main() -> None:
    parts = {each.__name__: each for each in (axes, long_prompt, branching)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    with tempfile.TemporaryDirectory() as scratch:
        for name in parser.parse_args().parts:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
