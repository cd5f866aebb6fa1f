"""The training time until the validation reward reaches a goal, with fixed groups, dynamic sampling and TRL.

Each run has one thread, and as many run at once as there are cores. The method is in docs/speed.md.
"""

import argparse
import json
import math
import os
import runpy
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import NamedTuple

from runs import MODEL, Run, read_lines, train, train_trl

from ramet.runtime.cores import usable_cores

RECIPES = Path(str(files("ramet") / "recipes"))
STEPS, NEW_TOKENS, VALIDATION_ROWS = 30, 8, 64
METHODS = {"fixed": [], "dynamic": ["grpo.use_dynamic_sampling=true"]}


class Task(NamedTuple):
    reward: str
    goal: float
    period: int


TASKS = {
    "quickstart": Task("rewards.py:exact_word", goal=0.9, period=5),
    "reverse": Task("task.py:score", goal=0.8, period=3),
}


def prepare(name: str, folder: Path) -> str:
    """Write the rows that all systems get, and return the model that they start from."""
    model = MODEL
    if name == "quickstart":
        training, validation = (read_lines(RECIPES / name / f"{split}.jsonl") for split in ("train", "validation"))
    else:
        task = runpy.run_path(str(RECIPES / name / "task.py"))
        training, validation = task["training"](), task["validation"]()
        model = str(folder / "sft/checkpoints/step_2/model")
        if not Path(model).exists():
            train(folder / "sft", "policy.device=cpu", config=f"{name}-sft")
    if not (folder / "validation.jsonl").exists():
        for split, rows in {"train": training, "validation": validation[:VALIDATION_ROWS]}.items():
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return model


def learn(name: str, method: str, seed: int, model: str, folder: Path, trl_python: str) -> Run:
    task, run_dir, validation = TASKS[name], folder / f"{method}-{seed}", folder / "validation.jsonl"
    finished = run_dir / "finished"
    if finished.exists():
        return Run(run_dir, math.nan)
    shutil.rmtree(run_dir, ignore_errors=True)
    if method == "trl":
        goal = ["--learn", RECIPES / name / task.reward, validation, task.period, task.goal, "--seed", seed]
        run = train_trl(trl_python, run_dir, model, "cpu", folder / "train.jsonl", NEW_TOKENS, STEPS, *goal)
    else:
        stop = f"stop_at_validation_metric: reward, stop_at_validation_threshold: {task.goal}"
        overrides = [
            f"seed={seed}",
            f"policy={{model_name: {model}, device: cpu}}",
            f"data.validation={validation}",
            f"grpo={{max_num_steps: {STEPS}, max_num_epochs: null, val_at_start: false, val_period: {task.period}}}",
            f"grpo={{num_generations_per_prompt: 8, {stop}}}",
            "checkpointing={enabled: false}",
        ]
        run = train(run_dir, *overrides, *METHODS[method], config=name)
    finished.touch()
    return run


def row(name: str, method: str, runs: list[Run]) -> str:
    """A run that misses the goal is the slowest in the median, and is shown with its last reward."""
    seconds, cells = [], []
    for run in runs:
        last, spent = run.lines("validation")[-1], sum(line["seconds"] for line in run.lines())
        has_arrived = last["reward"] >= TASKS[name].goal
        seconds.append(spent if has_arrived else math.inf)
        cells.append(f"{spent:.0f} ({last['step']})" if has_arrived else f"over {spent:.0f} ({last['reward']:.2f})")
    return f"| `{name}` | {method} | {median(seconds):.0f} s | {', '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="an interpreter that has TRL and reasoning-gym")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, "trl"], default=[*METHODS, "trl"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5, 6], help="TRL takes the first three")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--keep", type=Path, help="a folder for the runs; those that have finished are not repeated")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Task | Method | Median | Seconds (steps) for each seed |", "|---" * 4 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        jobs = {}
        for name in options.tasks:
            folder = (options.keep or Path(scratch)).resolve() / name
            folder.mkdir(parents=True, exist_ok=True)
            model = prepare(name, folder)
            for method in options.methods:
                seeds = options.seeds[:3] if method == "trl" else options.seeds
                jobs[name, method] = [
                    pool.submit(learn, name, method, seed, model, folder, options.trl_python) for seed in seeds
                ]
        for (name, method), own in jobs.items():
            print(row(name, method, [job.result() for job in own]), flush=True)


if __name__ == "__main__":
    main()
