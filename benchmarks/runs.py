"""Whole runs in processes of their own, and what they leave behind."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent.resolve()
WORKLOADS = HERE / "workloads"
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
class Run:
    folder: Path
    resident_gib: float

    def lines(self, split: str = "train") -> list[dict]:
        return [line for line in read_lines(self.folder / "metrics.jsonl") if line["split"] == split]

    def rollouts(self, step: int) -> list[dict]:
        return read_lines(self.folder / "rollouts" / f"train_{step:06d}.jsonl")

    def median(self, name: str) -> float:
        return median(line[name] for line in self.lines())

    @property
    def peak_gib(self) -> float:
        return self.lines()[-1].get("max_gpu_memory_gib", self.resident_gib)

    def __str__(self) -> str:
        return f"{self.median('seconds'):.1f} s, {self.peak_gib:.1f} GiB"


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def peak_gib(usage) -> float:
    return usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def measure(command: list[object], folder: Path) -> Run:
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(list(map(str, command)), env=os.environ | ENVIRONMENT, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(process.args)} failed:\n{output.read()[-4000:]}")
    run = Run(folder, peak_gib(usage))
    print(f"{folder.name}: steps of", *(f"{line['seconds']:.1f}" for line in run.lines()), "s", file=sys.stderr)
    return run


def workload(name: str) -> list[str]:
    """What turns `speed.yaml` into it."""
    return [f"data.train={WORKLOADS / name}.jsonl", f"policy.generation.max_new_tokens={MAX_NEW_TOKENS[name]}"]


def train(folder: Path, *overrides: str, config: object = WORKLOADS / "speed.yaml") -> Run:
    return measure([sys.executable, "-m", "ramet", "train", config, f"run_dir={folder}", *overrides], folder)


def train_trl(python: str, folder: Path, *arguments: object) -> Run:
    return measure([python, HERE / "trl_steps.py", folder, *arguments], folder)
