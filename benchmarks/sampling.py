"""Sampling alone: the local engine beside both ways that `transformers` has. The method is in docs/speed.md."""

import argparse
import asyncio
import json
import time
from pathlib import Path

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from ramet.cli.allocator import keep_freed_memory
from ramet.engines.base import Request
from ramet.engines.local.engine import LocalEngine
from ramet.engines.settings import GenerationSettings
from ramet.model.loading import load_module, load_policy, load_tokenizer
from ramet.model.settings import ModelSettings
from ramet.records import Sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = Path(__file__).parent / "workloads" / "long-prompt.jsonl"
PROMPTS, ROLLOUTS = 4, 8


def local_engine(prompts: list[list[int]], length: int) -> tuple[int, float]:
    policy = load_policy(ModelSettings(model_name=MODEL, device="cpu"), MODEL, trainable=False)
    engine = LocalEngine(policy, GenerationSettings(), context_length=1024, end_ids=frozenset(), decode=str)

    async def sample():
        requests = [Request(tuple(prompt), length, Sampling(), seed) for seed, prompt in enumerate(prompts)]
        return await asyncio.gather(*map(engine.generate, requests))

    started = time.perf_counter()
    return sum(len(turn.token_ids) for turn in asyncio.run(sample())), time.perf_counter() - started


def generate(prompts: list[list[int]], length: int) -> tuple[int, float]:
    module = load_module(MODEL, torch.float32)
    batch = load_tokenizer(MODEL).pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    started = time.perf_counter()
    output = module.generate(**batch, max_new_tokens=length, do_sample=True, top_k=0, eos_token_id=None)
    return output.numel() - batch["input_ids"].numel(), time.perf_counter() - started


def generate_batch(prompts: list[list[int]], length: int) -> tuple[int, float]:
    module = load_module(MODEL, torch.float32)
    sampling = GenerationConfig(max_new_tokens=length, do_sample=True, top_k=0, eos_token_id=-1)
    # Only whole pages are shared, and a page of the default size is longer than these prompts.
    batching = ContinuousBatchingConfig(page_size=16, num_blocks=1024, max_batch_tokens=256)
    started = time.perf_counter()
    outputs = module.generate_batch(prompts, sampling, batching)
    return sum(len(output.generated_tokens) for output in outputs.values()), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new-tokens", type=int, default=64)
    length = parser.parse_args().new_tokens
    keep_freed_memory()
    rows = map(json.loads, ROWS.read_text(encoding="utf-8").splitlines()[:PROMPTS])
    conversations = [row["responses_create_params"]["input"] for row in rows for _ in range(ROLLOUTS)]
    prompts = load_tokenizer(MODEL).apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]

    samplers = {"Ramet": local_engine, "`generate`": generate, "`generate_batch`": generate_batch}
    rates = {}
    print("| Sampler | Tokens/s | Ramet's speed beside it |", "|---|---|---|", sep="\n")
    for name, sampler in samplers.items():
        tokens, seconds = sampler(prompts, length)
        assert tokens == len(prompts) * length
        rates[name] = tokens / seconds
        print(f"| {name} | {rates[name]:.0f} | {rates['Ramet'] / rates[name]:.1f} times |", flush=True)


if __name__ == "__main__":
    main()
