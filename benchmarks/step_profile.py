"""Where a training step's time goes: the operators' own time, in the third step of each workload."""

import argparse
import asyncio
import time
from collections import Counter

import torch
from runs import MAX_NEW_TOKENS, MODEL, WORKLOADS, read_lines
from steps import Steps

from ramet.model.loading import load_policy, load_tokenizer
from ramet.model.settings import ModelSettings
from ramet.runtime.allocator import keep_freed_memory

KINDS = {
    "matrix products": ("aten::mm", "aten::addmm", "_linear_pointwise"),
    "attention": ("attention", "Tiled", "index_select", "index_copy", "lerp", "logaddexp"),
    "packing weights, AdamW": ("_reorder_linear_weight", "adamw"),
    "other operators": ("",),
}


def own_seconds(events) -> Counter[str]:
    """By kind of operator, without the operators that each one calls."""
    seconds, open_ones = Counter[str](), []
    for start, length, name in sorted((each.start_ns(), -each.duration_ns(), each.name()) for each in events):
        while open_ones and open_ones[-1][0] <= start:
            open_ones.pop()
        if open_ones:
            seconds[open_ones[-1][1]] += length / 1e9
        kind = next(kind for kind, parts in KINDS.items() if any(part in name for part in parts))
        seconds[kind] -= length / 1e9
        open_ones.append((start - length, kind))
    return seconds


async def profile(names: list[str]) -> dict[str, Counter[str]]:
    policy = load_policy(ModelSettings(model_name=MODEL, device="cpu"), MODEL, trainable=True)
    tokenizer, found = load_tokenizer(MODEL), {name: Counter[str]() for name in names}
    steps = Steps(policy, frozenset([tokenizer.eos_token_id]))

    async def profiled(name: str, phase: str, job):
        await policy.compute((profiler := torch.profiler.profile()).start)  # It sees only the thread that starts it.
        started, result = time.perf_counter(), await job
        total = time.perf_counter() - started
        await policy.compute(profiler.stop)
        seconds = own_seconds(profiler.profiler.kineto_results.events())
        seconds["Python"] = total - seconds.total()
        found[name].update({f"{phase}: {kind}": seconds[kind] for kind in (*KINDS, "Python")})
        return result

    for name in names:
        chats = [row["responses_create_params"]["input"] for row in read_lines(WORKLOADS / f"{name}.jsonl")[:4]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        for _ in range(2):  # The heap grows in both, and its page faults would count as the operators' time.
            await steps.learn(await steps.sample(prompts, MAX_NEW_TOKENS[name]))
        turns = await profiled(name, "Sampling", steps.sample(prompts, MAX_NEW_TOKENS[name]))
        await profiled(name, "Learning", steps.learn(turns))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=MAX_NEW_TOKENS, default=list(MAX_NEW_TOKENS))
    keep_freed_memory()
    found = asyncio.run(profile(names := parser.parse_args().workloads))
    print("| Share of a step | " + " | ".join(f"`{name}`" for name in names) + " |")
    print("|---" * (1 + len(names)) + "|")
    for part in found[names[0]]:
        print(f"| {part} | " + " | ".join(f"{each[part] / each.total():.0%}" for each in found.values()) + " |")


if __name__ == "__main__":
    main()
