"""The mismatch between a bfloat16 sampler and the learner in a random mixture of experts, with and without replay."""

import argparse
import asyncio
from dataclasses import replace
from random import Random

import numpy as np
import torch
from random_model import random_module

from ramet.engines.base import Request
from ramet.engines.local.engine import LocalEngine
from ramet.engines.settings import GenerationSettings
from ramet.learner.local import LocalLearner
from ramet.learner.passes import Objective
from ramet.learner.routes import unify_routes
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.loading import set_up_replay
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.model.settings import ModelSettings
from ramet.records import Sample, Sampling

VOCABULARY, PROMPT_TOKENS, SIBLINGS = 256, 32, 4
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "head_dim": 16, "num_attention_heads": 4}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 32, "norm_topk_prob": True}


def tiny_mixture(layers: int, device: str, dtype: torch.dtype) -> Policy:
    """Its weights are large enough for the experts to matter to the output."""
    sizes = SIZES | EXPERTS | {"num_hidden_layers": layers, "initializer_range": 0.15}
    network = Network(random_module("qwen3-30b-a3b", device, torch.float32, **sizes))
    set_up_replay(network, ModelSettings(model_name="random"))
    return Policy(network, dtype)


async def mismatch(sampler: Policy, policy: Policy, prompts: int, tokens: int) -> dict[str, np.ndarray]:
    """For each sampled token, the distance between the sampler's and the learner's log-probability."""
    length, random = PROMPT_TOKENS + tokens, Random(0)
    engine = LocalEngine(sampler, GenerationSettings(), context_length=length, end_ids=frozenset(), decode=str)
    learner = LocalLearner(policy, None, LearnerSettings(), Objective(LossSettings(), Sampling()), total_steps=1)
    openings = [random.choices(range(VOCABULARY), k=PROMPT_TOKENS) for _ in range(prompts)]
    requests = [Request(prompt, tokens, Sampling(), seed) for seed, prompt in enumerate(openings * SIBLINGS)]
    turns = await asyncio.gather(*map(engine.generate, requests))
    ways = {
        "without replay": [Sample((replace(turn, routes=()),), 0.0) for turn in turns],
        "with replay": unify_routes([Sample((turn,), 0.0) for turn in turns])[0],
    }
    gaps = {}
    for name, samples in ways.items():
        measured = await learner.measure(samples)
        gaps[name] = np.abs(np.concatenate([np.array(each.prev_logprobs) - each.logprobs for each in measured]))
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--learner", choices=["bfloat16", "float32"], default="bfloat16")
    options = parser.parse_args()
    sampler = tiny_mixture(options.layers, options.device, torch.bfloat16)
    learner = tiny_mixture(options.layers, options.device, getattr(torch, options.learner))
    found = asyncio.run(mismatch(sampler, learner, options.prompts, options.tokens))
    print("| | `token_mult_prob_error` | largest gap in log-probability |\n|---|---|---|")
    for name, gaps in found.items():
        print(f"| {name} | {np.exp(gaps).mean():.4f} | {gaps.max():.3f} |")


if __name__ == "__main__":
    main()
