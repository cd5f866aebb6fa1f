"""The CPU time and the memory that long rollouts take in the run's own process.

Each row is one real step of `ramet.train` in a new process: the code host, episodes, the chat template, the batch,
cutting, packing and saving. Except in the part `model`, the model is left out: replies are random words, and a
micro-batch is packed, and pickled as for a rank, but goes through no layer. Memory is read from Linux's /proc.
"""

import argparse
import json
import multiprocessing
import pickle
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from random import Random
from unittest.mock import patch

from growth import WORDS
from hardware import arithmetic, tree_of
from random_model import write_random_model
from runs import MODEL, WORKLOADS, Run
from transformers import AutoTokenizer

import ramet
from ramet.engines.local.engine import LocalEngine
from ramet.learner.optimizer import Optimizer
from ramet.learner.passes import Passes
from ramet.learner.tree import pack
from ramet.model.loading import load_skeleton
from ramet.records import Turn
from ramet.training.step import StepRunner

GROUP_SIZE = 8
ADDED_TOKENS = 21
"""About how many the environment and the template add to each turn."""


@dataclass(frozen=True)
class Shape:
    rollouts: int
    turns: int
    tokens_per_turn: int
    rewrite: bool = False
    with_model: bool = False


PARTS = {
    "turns": [Shape(4, turns, 100) for turns in (32, 320)],
    "branching": [Shape(4, turns, 100, rewrite=True) for turns in (32, 320)],
    "model": [Shape(2, turns, 25, with_model=True) for turns in (32, 320)],
    "small-step": [Shape(32, 28, 1143)],
    "step": [Shape(512, 28, 1143)],
}


@dataclass
class Cost:
    tokens: int = 0
    flop: float = 0.0
    pickled_bytes: int = 0
    seconds: float = 0.0
    bytes_before: int = 0
    peak_bytes: int = 0

    def start(self) -> None:
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")  # Resets the peak.
        self.bytes_before = peak_bytes()
        self.seconds = time.process_time()

    def stop(self) -> None:
        self.seconds = time.process_time() - self.seconds
        self.peak_bytes = peak_bytes()


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[1])


def config_of(shape: Shape, model: Path, folder: Path) -> dict:
    dialogue = {"turns": shape.turns, "rewrite": shape.rewrite}
    generation = {"max_new_tokens": shape.tokens_per_turn - ADDED_TOKENS}
    prompts = max(1, shape.rollouts // GROUP_SIZE)
    return {
        "run_dir": str(folder),
        "policy": {"model_name": str(model), "max_total_sequence_length": 40960, "generation": generation},
        "data": {"train": [{"prompt": f"Question {number}"} for number in range(prompts)]},
        "env": {"dialogue": {"type": f"{WORKLOADS / 'dialogue.py'}:Dialogue", "args": dialogue}},
        "grpo": {
            "num_prompts_per_step": prompts,
            "num_generations_per_prompt": shape.rollouts // prompts,
            "max_rollout_turns": shape.turns,
            "max_num_steps": 1,
        },
        "checkpointing": {"enabled": False},
    }


def cost_of(shape: Shape, model: Path) -> Cost:
    cost = Cost()
    words = AutoTokenizer.from_pretrained(model).encode("".join(WORDS))
    collect = StepRunner.collect

    async def collect_from_now(runner):
        cost.start()
        return await collect(runner)

    async def generate(_, request) -> Turn:
        random, count = Random(request.seed), request.max_new_tokens
        # Through JSON, as from a server, so that each id is an object of its own.
        ids = json.loads(json.dumps(random.choices(words, k=count)))
        logprobs = tuple(-random.getrandbits(24) / 2**22 for _ in ids)  # Each is a float32, as a model's are.
        return Turn(request.prompt_ids, tuple(ids), logprobs, (0,) * count, "length")

    def learn(_, samples, *__) -> None:
        cost.tokens += len(pack(samples, share=True).token_ids)
        cost.pickled_bytes += len(pickle.dumps(samples))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        stack.enter_context(patch.object(StepRunner, "collect", collect_from_now))
        if not shape.with_model:
            stack.enter_context(patch.object(LocalEngine, "generate", generate))
            stack.enter_context(patch.object(Passes, "learn", learn))
            stack.enter_context(patch.object(Optimizer, "apply", lambda *_: 0.0))
        ramet.train(config_of(shape, model, folder), quiet=True)
        cost.stop()
        if shape.with_model:
            tree = tree_of(Run(folder, 0).rollouts(1))
            cost.tokens, cost.flop = tree.tokens, arithmetic(load_skeleton(str(model)), tree)
    return cost


def row_of(part: str, shape: Shape, cost: Cost) -> str:
    flop = f"{cost.flop / 1e9:,.0f}" if cost.flop else ""
    sizes = (cost.peak_bytes - cost.bytes_before, cost.peak_bytes, cost.pickled_bytes)
    cells = [part, f"{shape.rollouts} x {shape.turns}", f"{cost.tokens:,}", flop, f"{cost.seconds:.1f} s"]
    cells += [f"{size / 1e6:,.1f} MB" if size else "" for size in sizes]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().parts
    print("| Part | Rollouts x turns | Distinct tokens | GFLOP | CPU time | Added memory | Peak memory | Pickled |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        model = write_random_model("toy", MODEL, Path(scratch), "cpu", vocab_size=49152)
        for part in parts:
            for shape in PARTS[part]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    print(row_of(part, shape, process.submit(cost_of, shape, model).result()), flush=True)


if __name__ == "__main__":
    main()
