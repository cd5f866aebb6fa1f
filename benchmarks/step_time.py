"""Whole training steps of Ramet and of TRL's `GRPOTrainer`, one after the other. The method is in docs/speed.md."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from hardware import arithmetic, matmul_rate, tree_of
from random_model import SHAPES, write_random_model
from runs import MAX_NEW_TOKENS, MODEL, WORKLOADS, train, train_trl, workload

from ramet.model.loading import load_skeleton

COLUMNS = ("Workload", "Ramet", "TRL", "Speed", "Memory", "Distinct tokens", "GFLOP/s", "Share of the limit", "Answers")


def compare(name: str, model: str, options: argparse.Namespace, scratch: Path) -> str:
    device, steps = options.device, options.steps
    own = [f"policy.model_name={model}", f"policy.device={device}", f"grpo.max_num_steps={steps}"]
    rate = matmul_rate(device)
    ramet = train(scratch / f"ramet-{name}", *workload(name), *own)
    rate = max(rate, matmul_rate(device))
    arguments = [model, device, WORKLOADS / f"{name}.jsonl", MAX_NEW_TOKENS[name], steps]
    trl = train_trl(options.trl_python, scratch / f"trl-{name}", *arguments)

    module, lengths = load_skeleton(model), "gen_tokens_per_sample/mean"
    trees = {line["seconds"]: tree_of(ramet.rollouts(line["step"]))._replace(keys=0) for line in ramet.lines()}
    share = median(arithmetic(module, tree) / rate / seconds for seconds, tree in trees.items())
    return (
        f"| `{name}` | {ramet} | {trl} | {trl.median('seconds') / ramet.median('seconds'):.1f} times | "
        f"{ramet.peak_gib / trl.peak_gib:.0%} | {ramet.median('num_learner_tokens'):,.0f} | {rate / 1e9:.0f} | "
        f"{share:.0%} | {ramet.median(lengths):.1f} and {trl.median(lengths):.1f} tokens |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="an interpreter that has TRL")
    parser.add_argument("--workloads", nargs="+", choices=MAX_NEW_TOKENS, default=list(MAX_NEW_TOKENS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this size, with the model's tokenizer")
    options = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |", "|---" * len(COLUMNS) + "|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model
        if options.shape:
            model = str(write_random_model(options.shape, model, Path(scratch, "model"), options.device))
        for name in options.workloads:
            print(compare(name, model, options, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
