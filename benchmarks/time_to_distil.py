"""The training time until the quickstart's validation reward reaches 0.9, from rewards and from a teacher alone."""

import argparse
import tempfile
from pathlib import Path

from runs import Run, train

GOAL, PERIOD, STEPS = 0.9, 2, 30
VALIDATION = f"val_period: {PERIOD}, stop_at_validation_metric: reward, stop_at_validation_threshold: {GOAL}"
COMMON = ["policy.device=cpu", f"grpo={{max_num_steps: {STEPS}, val_at_start: false, {VALIDATION}}}"]


def methods(teacher: Path) -> dict[str, list[str]]:
    """The environment's reward then only validates."""
    taught = [f"env.extract.teacher={{model_name: {teacher}, replaces_reward: true}}"]
    eight = ["grpo.num_generations_per_prompt=8"]
    single = ["grpo={num_prompts_per_step: 8, num_generations_per_prompt: 1}"]
    return {
        "GRPO": eight,
        "sampled token": [*taught, *eight],
        "forward KL": [*taught, *single, "env.extract.teacher.top_k=32"],
    }


def cell(run: Run) -> str:
    last, seconds = run.lines("validation")[-1], sum(line["seconds"] for line in run.lines())
    missed = "" if last["reward"] >= GOAL else f", and only {last['reward']:.2f}"
    return f"{last['step']} steps, {seconds:.0f} s{missed}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--teacher", type=Path, help="the quickstart's trained model; by default it is trained first")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        teacher = options.teacher
        if teacher is None:
            teacher = train(Path(scratch, "teacher"), config="quickstart").folder / "checkpoints" / "step_30" / "model"
        ways = methods(teacher.resolve())
        print("| Seed | " + " | ".join(ways) + " |", "|---" * (1 + len(ways)) + "|", sep="\n")
        for seed in options.seeds:
            cells = []
            for name, own in ways.items():
                overrides = [*COMMON, *own, f"seed={seed}", "checkpointing={enabled: false}"]
                cells.append(cell(train(Path(scratch, f"{name} {seed}"), *overrides, config="quickstart")))
            print(f"| {seed} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
