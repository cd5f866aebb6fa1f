"""The training time until the quickstart's validation reward reaches 0.9, for Ramet and for TRL."""

import argparse
import tempfile
from importlib.resources import files
from pathlib import Path

from runs import MODEL, Run, train, train_trl

GOAL, PERIOD, STEPS = 0.9, 5, 30


def row(name: str, run: Run) -> str:
    last, seconds = run.lines("validation")[-1], sum(line["seconds"] for line in run.lines())
    return f"| {name} | {last['reward']:.2f} | {last['step']} | {seconds:.0f} s | {run.peak_gib:.1f} GiB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="an interpreter that has TRL")
    options, recipe = parser.parse_args(), files("ramet") / "recipes" / "quickstart"
    stop = f"val_period: {PERIOD}, stop_at_validation_metric: reward, stop_at_validation_threshold: {GOAL}"
    own = [f"grpo={{max_num_steps: {STEPS}, val_at_start: false, {stop}}}", "checkpointing={enabled: false}"]
    theirs = [MODEL, "cpu", recipe / "train.jsonl", 8, STEPS, "--learn", recipe / "validation.jsonl", PERIOD, GOAL]
    print("| System | Validation reward | At step | Training time | Peak memory |", "|---" * 5 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        print(row("Ramet", train(Path(scratch, "ramet"), "policy.device=cpu", *own, config="quickstart")), flush=True)
        print(row("TRL", train_trl(options.trl_python, Path(scratch, "trl"), *theirs)))


if __name__ == "__main__":
    main()
