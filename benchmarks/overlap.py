"""Lag 2 beside lag 0, with an environment whose latency is long-tailed and about equal to the compute time.

A run without latency gives a step's compute time. Each rollout is then scored after a log-normal delay, scaled so that
the slowest of a step's rollouts takes that long on average. Both lags meet the same delays.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from random import Random
from statistics import fmean

import ramet

HERE = Path(__file__).parent.resolve()
ROLLOUTS = 32
SIGMA = 1.0


def delay(seed: object) -> float:
    return Random(str(seed)).lognormvariate(0, SIGMA)


class Slow(ramet.Environment):
    """Its reward is a hash of the answer, so that every group is trained on."""

    def __init__(self, scale: float) -> None:
        self.scale = scale

    async def score(self, episode: ramet.Episode) -> float:
        await asyncio.sleep(self.scale * delay((episode.row, episode.index)))
        return zlib.crc32(episode.answer.encode()) % 1000 / 1000


def train(lag: int, scale: float, steps: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "run_dir": "run",
            "seed": 0,
            "policy": {
                "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
                "device": "cpu",
                "optimizer": {"lr": 1e-7},
                "generation": {"max_new_tokens": 8},
            },
            "data": {"train": str(HERE / "workloads" / "short-prompt.jsonl")},
            "env": {"slow": {"type": f"{__file__}:Slow", "args": {"scale": scale}}},
            "grpo": {
                "num_prompts_per_step": 4,
                "num_generations_per_prompt": ROLLOUTS // 4,
                "max_num_steps": steps,
                "max_trajectory_age_steps": lag,
            },
            "checkpointing": {"enabled": False},
        }
        Path(folder, "config.yaml").write_text(json.dumps(config))
        command = [sys.executable, "-m", "ramet", "train", Path(folder, "config.yaml")]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        )
        return list(map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    compute = fmean(step["seconds"] for step in train(0, 0, 5)[1:])
    scale = compute / fmean(max(delay((trial, n)) for n in range(ROLLOUTS)) for trial in range(2000))
    print(f"A step computes for {compute:.1f} s. A rollout's median delay is {scale:.2f} s.\n")
    print("| Lag | A step | Speed | Sampler idle | Learner idle | Stragglers restarted |\n|---|---|---|---|---|---|")
    baseline = None
    for lag in (0, 2):
        lines = train(lag, scale, steps)
        total, sampling, learning = (
            sum(line[key] for line in lines) for key in ("seconds", "timing/sampling", "timing/learning")
        )
        baseline = baseline or total
        restarted = sum(line.get("num_restarted_stragglers", 0) for line in lines)
        print(
            f"| {lag} | {total / steps:.1f} s | {baseline / total:.2f} times | {1 - sampling / total:.0%} | "
            f"{1 - learning / total:.0%} | {restarted} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
