"""Whole training steps of Ramet and of TRL's `GRPOTrainer`, one after the other. The method is in docs/speed.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from random_model import SHAPES, write_random_model

HERE = Path(__file__).parent.resolve()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_NEW_TOKENS = {"short-prompt": 16, "long-prompt": 32, "long-answer": 96}
ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TOP_PAD_": "268435456",
    "MALLOC_ARENA_MAX": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gib: float
    answer_tokens: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gib:.1f} GiB"


def measure(command: list[object], run_dir: Path) -> Measurement:
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(list(map(str, command)), env=os.environ | ENVIRONMENT, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(process.args)} failed:\n{output.read()[-4000:]}")
    steps = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    print(f"{run_dir.name}: steps of", *(f"{step['seconds']:.1f}" for step in steps), "s", file=sys.stderr)
    resident_gib = usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return Measurement(
        seconds=median(step["seconds"] for step in steps),
        peak_gib=steps[-1].get("max_gpu_memory_gib", resident_gib),
        answer_tokens=fmean(step["gen_tokens_per_sample/mean"] for step in steps),
    )


def compare(workload: str, model: object, options: argparse.Namespace, scratch: Path) -> str:
    rows, limit = HERE / "workloads" / f"{workload}.jsonl", MAX_NEW_TOKENS[workload]
    ours, theirs = scratch / f"ramet-{workload}", scratch / f"trl-{workload}"
    overrides = {
        "run_dir": ours,
        "data.train": rows,
        "policy.model_name": model,
        "policy.device": options.device,
        "policy.generation.max_new_tokens": limit,
        "grpo.max_num_steps": options.steps,
    }
    train = [sys.executable, "-m", "ramet", "train", HERE / "workloads" / "speed.yaml"]
    ramet = measure([*train, *(f"{key}={value}" for key, value in overrides.items())], ours)
    arguments = [model, options.device, rows, limit, options.steps, theirs]
    trl = measure([options.trl_python, HERE / "trl_steps.py", *arguments], theirs)
    return (
        f"| `{workload}` | {ramet} | {trl} | {trl.seconds / ramet.seconds:.1f} times | "
        f"{ramet.peak_gib / trl.peak_gib:.0%} | {ramet.answer_tokens:.1f} and {trl.answer_tokens:.1f} |"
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
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model
        if options.shape:
            model = write_random_model(options.shape, model, Path(scratch, "model"), options.device)
        rows = [compare(workload, model, options, Path(scratch)) for workload in options.workloads]
    print("| Workload | Ramet | TRL | Speed | Memory | Tokens in an answer |", "|---" * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
