"""Which principles can a small model judge better than chance?

The judge recipe's policy answers its prompts. A rule ranks the answers to each prompt by a principle, and the judge
compares the best with the worst through Ramet's own strategy, in both orders and by its token probabilities.
"""

import argparse
import asyncio
import json
import math
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import islice
from pathlib import Path

import ramet
from ramet.engines.local.build import load_chat_model
from ramet.judges.pairwise import PairwiseJudge
from ramet.judges.settings import GroupJudgeSettings
from ramet.recipes.judge.measures import leaning

# For each principle, how well an answer meets it.
PRINCIPLES = {
    "is more positive": leaning,
    "is more negative": lambda answer, row: -leaning(answer, row),
    "is shorter": lambda answer, _: -len(answer),
    "is longer": lambda answer, _: len(answer),
}


def sampled_answers() -> list[list[dict]]:
    answers = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(ramet.__file__).parent / "recipes" / "judge"
        config = {
            "run_dir": folder,
            "policy": {"model_name": "HuggingFaceTB/SmolLM2-135M-Instruct", "generation": {"max_new_tokens": 5}},
            "data": {"train": str(recipe / "train.jsonl")},
            "env": {"review": {"reward": f"{recipe}/measures.py:leaning"}},
            "eval": {"num_repeats": 8, "limit": 120},
        }
        ramet.evaluate(config, quiet=True)
        for line in map(json.loads, Path(folder, "rollouts", "validation_000000.jsonl").read_text().splitlines()):
            answers[line["group_id"]].append(line)
    return list(answers.values())


def contrasts(groups, merit):
    """For each prompt whose answers differ in merit: the prompt, its best answer and its worst."""
    for group in groups:
        row = group[0]["row"]
        worst, *_, best = sorted((line["answer"] for line in group), key=lambda answer: merit(answer, row))
        if merit(best, row) > merit(worst, row):
            yield row["messages"], best, worst


async def measure(name: str, answers: list[list[dict]], limit: int) -> None:
    settings = GroupJudgeSettings(type="pairwise", model=name, verdict="probabilities")
    async with AsyncExitStack() as stack:
        judge = PairwiseJudge(settings, load_chat_model(name, "auto", stack), seed=0)
        for principle, merit in PRINCIPLES.items():
            pairs = list(islice(contrasts(answers, merit), limit))
            right, bias = 0, 0.0
            for prompt, *pair in pairs:
                found = await judge.compare(
                    prompt, list(map(ramet.Response, pair)), f"The better answer {principle}.", None
                )
                right += found.rewards[0] > found.rewards[1]
                bias += found.metrics["num_net_first"] / 2 / len(pairs)
            by_chance = sum(math.comb(len(pairs), k) for k in range(right, len(pairs) + 1)) / 2 ** len(pairs)
            print(f"| {name} | {principle} | {right} of {len(pairs)} | {by_chance:.2g} | {bias:+.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("judges", nargs="*", default=[f"HuggingFaceTB/SmolLM2-{n}M-Instruct" for n in (360, 135)])
    options = parser.parse_args()
    answers = sampled_answers()
    print("| Judge | The better answer | Right | p, by chance | Position bias |\n|---|---|---|---|---|")
    for name in options.judges:
        asyncio.run(measure(name, answers, options.pairs))


if __name__ == "__main__":
    main()
