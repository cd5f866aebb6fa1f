"""Hybrids and mixtures of experts in bfloat16, with the fast paths: sampler against learner, and tree against plain.

Each model has random weights, a few layers, and heads and states of real size. The reference is one stock pass in
float32 for each turn. The rounding is how far stock passes in bfloat16 lie from it, and bounds Ramet's errors.
"""

import argparse
import asyncio
import math
import sys
from collections.abc import Iterator, Sequence
from copy import deepcopy

import torch
from gpu_workloads import Workload
from steps import Steps, advantage
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoConfig, AutoModelForCausalLM

from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Turn

MAX_TIMES_THE_ROUNDING = 3

WORKLOAD = Workload("", 2, rollouts=4, prompt_tokens=400, answer_tokens=48, turns=2, tool_tokens=64, vocabulary=8192)
TOY_WORKLOAD = Workload("", 1, rollouts=4, prompt_tokens=24, answer_tokens=6, turns=2, tool_tokens=4, vocabulary=256)

_COMMON = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
_TOY = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "initializer_range": 0.08}
_TOY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mamba_num_heads": 2, "n_groups": 1, "chunk_size": 16}
# Among a toy's few tokens, one that rounding sent to another expert would decide the error. So each takes them all.
_TOY |= {"num_experts": 4, "num_local_experts": 4}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 512}
MODELS = {
    "hybrid": {
        "qwen3_5_text": {"head_dim": 256, "linear_num_key_heads": 8, "linear_num_value_heads": 16}
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
        "nemotron_h": {"head_dim": 128, "mamba_num_heads": 16, "mamba_head_dim": 64, "n_groups": 4, "chunk_size": 128}
        | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention"]},
    },
    "experts": {
        "qwen3_moe": {"head_dim": 128, "num_hidden_layers": 2, "num_experts": 16} | _EXPERTS,
        "gpt_oss": {"head_dim": 64, "num_hidden_layers": 2, "num_local_experts": 16, "num_experts_per_tok": 4},
    },
}


def random_module(model_type: str, sizes: dict, vocabulary: int, device: str):
    sizes = _COMMON | sizes
    if device == "cpu":
        sizes |= {name: size for name, size in _TOY.items() if name in sizes or name == "initializer_range"}
    tokens = {"vocab_size": vocabulary, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.for_model(model_type, **sizes, **tokens)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def flat_gradient(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in weights])


def plain(module, dtype: torch.dtype, rollouts: Sequence[tuple[Turn, ...]]) -> tuple[Tensor, Tensor]:
    """The sampled tokens' log-probabilities and the policy gradient, from a copy that computes in `dtype`."""
    module = deepcopy(module)
    for weight in module.parameters():  # Not the buffers, as rotary frequencies stay in float32.
        weight.data = weight.data.to(dtype)
    logprobs, gradient = [], 0
    for index, turns in enumerate(rollouts):
        for turn in turns:
            ids = torch.tensor([*turn.prompt_ids, *turn.token_ids], device=module.device)
            start = len(turn.prompt_ids)
            logits = module(ids[None], use_cache=False).logits[0, start - 1 : -1].float()
            own = logits.log_softmax(-1).gather(-1, ids[start:, None])[:, 0]
            module.zero_grad()
            (-advantage(index) * own.sum()).backward()
            gradient += flat_gradient(list(module.parameters())).float()
            logprobs.append(own.detach())
    sampled = torch.cat(logprobs)
    return sampled, gradient / len(sampled)


def step(policy: Policy, workload: Workload) -> tuple[list[tuple[Turn, ...]], float, Tensor]:
    """The rollouts, the mean gap between the sampler's and the learner's log-probabilities, and the gradient."""
    steps, gradients = Steps(policy, max_grad_norm=None), []

    def watch(optimizer, *_) -> None:
        gradients.append(flat_gradient(optimizer.param_groups[0]["params"]))

    with asyncio.Runner() as runner, register_optimizer_step_pre_hook(watch):
        rollouts = runner.run(steps.roll_out(workload.groups()))
        metrics = runner.run(steps.learn_rollouts(rollouts))
    return rollouts, math.log(metrics["token_mult_prob_error"]), gradients[0]


def problems_of(model_type: str, sizes: dict, device: str) -> Iterator[str]:
    workload = TOY_WORKLOAD if device == "cpu" else WORKLOAD
    stock = random_module(model_type, sizes, workload.vocabulary, device)
    network = Network(deepcopy(stock))
    rollouts, gap, gradient = step(Policy(network, torch.bfloat16), workload)
    if not network.runs_trees or (device == "cuda" and not network.fast.flash):
        yield f"{model_type} did not run on a tree with the fast paths."

    exact_logprobs, exact = plain(stock, torch.float32, rollouts)
    rounded_logprobs, rounded = plain(stock, torch.bfloat16, rollouts)
    errors = {
        "sampler against learner": (gap, (rounded_logprobs - exact_logprobs).abs().mean()),
        "tree gradient against plain": (
            (gradient - exact).norm() / exact.norm(),
            (rounded - exact).norm() / exact.norm(),
        ),
    }
    for name, (error, rounding) in errors.items():
        line = f"{model_type}, {name}: {error:.4f}, where rounding gives {rounding:.4f}."
        print(line)
        if not error <= MAX_TIMES_THE_ROUNDING * rounding:
            yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=MODELS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu rehearses at toy size")
    options = parser.parse_args()
    models = MODELS[options.kind].items()
    problems = [problem for model_type, sizes in models for problem in problems_of(model_type, sizes, options.device)]
    if problems:
        sys.exit("\n".join(["Failed:", *problems]))


if __name__ == "__main__":
    main()
