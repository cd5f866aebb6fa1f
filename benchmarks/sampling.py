"""Sampling alone: the local engine beside vLLM and both ways of `transformers`. The method is in docs/speed.md."""

import argparse
import asyncio
import json
import os
import subprocess
import time
from functools import partial

import torch
from runs import ENVIRONMENT, HERE, MODEL, WORKLOADS, read_lines
from steps import ROLLOUTS, Steps
from transformers import ContinuousBatchingConfig, GenerationConfig

from ramet.model.loading import load_module, load_policy, load_tokenizer
from ramet.model.settings import ModelSettings
from ramet.runtime.allocator import keep_freed_memory

PROMPTS, WARM_UP = 4, [5, 6, 7]
VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
}


def local_engine(prompts: list[list[int]], length: int) -> tuple[int, float]:
    steps = Steps(load_policy(ModelSettings(model_name=MODEL, device="cpu"), MODEL, trainable=False))
    (runner := asyncio.Runner()).run(steps.sample([WARM_UP], 2))
    started = time.perf_counter()
    turns = runner.run(steps.sample(prompts, length))
    return sum(len(turn.token_ids) for turn in turns), time.perf_counter() - started


def vllm(python: str, prompts: list[list[int]], length: int) -> tuple[int, float]:
    job, variables = json.dumps([MODEL, prompts, ROLLOUTS, length]), os.environ | ENVIRONMENT | VLLM
    variables["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    output = subprocess.check_output([python, HERE / "vllm_sampling.py"], input=job, text=True, env=variables)
    _, tokens, seconds = next(line for line in output.splitlines() if line.startswith("Sampled")).split()
    return int(tokens), float(seconds)


def generate(prompts: list[list[int]], length: int) -> tuple[int, float]:
    module = load_module(MODEL, torch.float32)
    batch = load_tokenizer(MODEL).pad({"input_ids": prompts * ROLLOUTS}, padding_side="left", return_tensors="pt")
    module.generate(torch.tensor([WARM_UP]), max_new_tokens=2)
    started = time.perf_counter()
    output = module.generate(**batch, max_new_tokens=length, do_sample=True, top_k=0, eos_token_id=None)
    return output.numel() - batch["input_ids"].numel(), time.perf_counter() - started


def generate_batch(prompts: list[list[int]], length: int) -> tuple[int, float]:
    module = load_module(MODEL, torch.float32)
    sampling = GenerationConfig(max_new_tokens=length, do_sample=True, top_k=0, eos_token_id=-1)
    # Only whole pages are shared, and a page of the default size is longer than these prompts.
    batching = ContinuousBatchingConfig(page_size=16, num_blocks=1024, max_batch_tokens=256)
    module.generate(torch.tensor([WARM_UP]), max_new_tokens=2)
    started = time.perf_counter()
    outputs = module.generate_batch([each for each in prompts for _ in range(ROLLOUTS)], sampling, batching)
    return sum(len(output.generated_tokens) for output in outputs.values()), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--vllm-python", help="an interpreter that has a CPU build of vLLM")
    options = parser.parse_args()
    keep_freed_memory()
    chats = [row["responses_create_params"]["input"] for row in read_lines(WORKLOADS / "long-prompt.jsonl")[:PROMPTS]]
    prompts = load_tokenizer(MODEL).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    peer = {"vLLM": partial(vllm, options.vllm_python)} if options.vllm_python else {}
    samplers, rates = {"Ramet": local_engine, **peer, "`generate`": generate, "`generate_batch`": generate_batch}, {}
    print("| Sampler | Tokens/s | Ramet's speed beside it |", "|---|---|---|", sep="\n")
    for name, sampler in samplers.items():
        tokens, seconds = sampler(prompts, options.new_tokens)
        assert tokens == PROMPTS * ROLLOUTS * options.new_tokens
        rates[name] = tokens / seconds
        print(f"| {name} | {rates[name]:.0f} | {rates['Ramet'] / rates[name]:.1f} times |", flush=True)


if __name__ == "__main__":
    main()
