"""The host's time for a token of 256 sequences on the GPU's path, without a GPU. The method is in docs/gpu.md.

It takes the counting device from the tests: run it with PYTHONPATH=tests.
"""

import asyncio
import time
from itertools import pairwise
from statistics import median

import pytest
import torch
from random_model import random_module

from ramet.engines.base import Request
from ramet.engines.local.engine import LocalEngine
from ramet.engines.settings import GenerationSettings
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Sampling
from ramet.runtime.garbage import collect_old_garbage_rarely
from support.counted_gpu import Counts, counted_gpu

GROUPS, ROLLOUTS, TOKENS = 16, 16, 200
CONTEXTS = 1500, 4600, 32_000


async def milliseconds(policy: Policy, counts: Counts, context: int) -> list[float]:
    """From one replay to the next. Half of a context is the group's prompt, and half the rollout's own."""
    sequences, half = GROUPS * ROLLOUTS, context // 2
    settings = GenerationSettings(max_batch_sequences=sequences, max_batch_tokens=1 << 20, kv_cache_gib=1000)
    engine = LocalEngine(policy, settings, context_length=40_960, end_ids=frozenset(), decode=str)
    prompts = [(index // ROLLOUTS,) * half + (1000 + index,) * half for index in range(sequences)]
    requests = [Request(prompt, TOKENS + seed // 8, Sampling(), seed) for seed, prompt in enumerate(prompts)]
    turns, stamps, replays = asyncio.gather(*map(engine.generate, requests)), [], counts.of["replays"]
    while len(stamps) < TOKENS - 1:
        await asyncio.sleep(0)
        if counts.of["replays"] > replays + len(stamps):
            stamps.append(time.perf_counter())
    await turns
    return [1000 * (after - before) for before, after in pairwise(stamps)]


def main() -> None:
    collect_old_garbage_rarely()
    print("| Context | Median | p90 |", "|---|---|---|", sep="\n")
    with pytest.MonkeyPatch.context() as patch, counted_gpu(patch) as counts:
        # A replay costs the host the same for any number of layers.
        module = random_module("qwen3-0.6b", "meta", torch.float32, num_hidden_layers=1)
        policy = Policy(Network(module), torch.bfloat16, trainable=False)
        for context in CONTEXTS:
            times = sorted(asyncio.run(milliseconds(policy, counts, context)))
            print(f"| {context:,} | {median(times):.2f} ms | {times[len(times) * 9 // 10]:.2f} ms |", flush=True)


if __name__ == "__main__":
    main()
