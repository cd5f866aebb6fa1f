"""A step on a GPU, beside `generate` with a padded backward pass. It downloads nothing, and needs no peer's venv."""

import argparse
import asyncio
import gc
from collections.abc import Callable
from functools import partial
from random import Random
from statistics import median

import torch
from hardware import Tree, arithmetic, matmul_rate, timed
from random_model import SHAPES, random_module
from steps import ROLLOUTS, Steps, advantage

from ramet.model.network import Network
from ramet.model.policy import Policy

Prompts = list[tuple[int, ...]]


def ramet_steps(module, dtype: torch.dtype, options: argparse.Namespace) -> Callable[[Prompts], None]:
    steps, runner = Steps(Policy(Network(module), dtype)), asyncio.Runner()
    return lambda prompts: runner.run(steps.learn(runner.run(steps.sample(prompts, options.new_tokens))))


def plain_steps(module, dtype: torch.dtype, options: argparse.Namespace) -> Callable[[Prompts], None]:
    optimizer, new = torch.optim.AdamW(module.parameters(), lr=5e-6, fused=True), options.new_tokens
    autocast = partial(torch.autocast, options.device, dtype, enabled=dtype != torch.float32)

    def step(prompts: Prompts) -> None:
        ids = torch.tensor(prompts, device=options.device).repeat_interleave(ROLLOUTS, 0)
        with autocast():
            ids = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=True, top_k=0)
        advantages = torch.tensor([advantage(index) for index in range(len(ids))], device=options.device)
        for part, weights in zip(ids.split(options.micro_batch), advantages.split(options.micro_batch), strict=True):
            with autocast():
                logits = module(part[:, :-1], logits_to_keep=new, use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(-1, part[:, -new:, None])[..., 0]
            (-(weights[:, None] * logprobs).sum() / (len(ids) * new)).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(steps_of: Callable, tree: Tree, options: argparse.Namespace) -> tuple[float, float, str]:
    """The median step after the first, the FLOP that it needs, and the peak memory."""
    on_gpu, random = options.device == "cuda", Random(0)
    depth = {"num_hidden_layers": options.layers} if options.layers else {}
    module = random_module(options.shape, options.device, torch.float32, **depth)
    step = steps_of(module, torch.bfloat16 if on_gpu else torch.float32, options)
    seconds = []
    for _ in range(1 + options.steps):
        prompts = [tuple(random.choices(range(1000), k=options.prompt_tokens)) for _ in range(options.prompts)]
        seconds.append(timed(partial(step, prompts), options.device))
    memory = f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if on_gpu else ""
    return median(seconds[1:]), arithmetic(module, tree), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--layers", type=int, help="fewer layers, for a shape that one GPU cannot train")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--micro-batch", type=int, default=4, help="sequences in one padded pass")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    prompt, new, rate = options.prompt_tokens, options.new_tokens, matmul_rate(options.device)
    group = prompt + ROLLOUTS * new, ROLLOUTS * new, prompt**2 / 2 + ROLLOUTS * new * (prompt + new / 2)
    tree = Tree(*(options.prompts * each for each in group))
    print(f"Matrices multiply at {rate / 1e12:.3g} TFLOP/s.\n")
    print("| System | A step | Ramet's speed beside it | Share of the limit | GPU memory |", "|---" * 5 + "|", sep="\n")
    found = {}
    for name, steps_of in {"Ramet": ramet_steps, "`generate`, padded": plain_steps}.items():
        found[name], flop, memory = measure(steps_of, tree, options)
        seconds, share = found[name], flop / rate / found[name]
        print(f"| {name} | {seconds:.2f} s | {seconds / found['Ramet']:.1f} times | {share:.0%} | {memory} |")
        gc.collect()
        if options.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
