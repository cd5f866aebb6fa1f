"""Peak memory while a tiny Qwen3 trains on one tree: half of it is the prompt, and the rest four answers."""

import argparse
import asyncio
import multiprocessing
import resource
import time
from random import Random

import torch
from random_model import random_module
from runs import peak_gib
from steps import Steps

from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Turn

TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def peak_mib() -> float:
    return 1024 * peak_gib(resource.getrusage(resource.RUSAGE_SELF))


def train(tokens: int) -> str:
    policy, random = Policy(Network(random_module("qwen3-0.6b", "cpu", torch.float32, **TINY, **HEADS))), Random(0)
    steps = Steps(policy, micro_batch_tokens=tokens)
    prompt, length = tuple(random.choices(range(256), k=tokens // 2)), tokens // 8
    answers = [tuple(random.choices(range(256), k=length)) for _ in range(4)]
    turns = [Turn(prompt, answer, (0.0,) * length, (0,) * length, "length") for answer in answers]
    before, started = peak_mib(), time.perf_counter()
    metrics = asyncio.run(steps.learn(turns))
    assert metrics["num_micro_batches"] == 1 and metrics["grad_norm"] > 0
    grown = peak_mib() - before
    return f"| {tokens:,} | {time.perf_counter() - started:.1f} s | {grown:.0f} MiB | {1024 * grown / tokens:.1f} KiB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8000, 16000, 32000])
    print("| Tokens | Time | Growth of the process | For each token |", "|---" * 4 + "|", sep="\n")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print(*pool.imap(train, parser.parse_args().tokens), sep="\n")


if __name__ == "__main__":
    main()
