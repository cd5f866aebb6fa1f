"""The limit: how fast this machine multiplies matrices, and how much multiplying a model needs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch


def timed(work: Callable[[], object], device: str = "cpu") -> float:
    started = time.perf_counter()
    work()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def matmul_rate(device: str = "cpu") -> float:
    """FLOP/s on large square matrices: the best of ten tries with each library that torch has for it."""
    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    ways = [partial(torch.mm, matrix, matrix)]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        ways.append(partial(torch.ops.mkldnn._linear_pointwise, matrix, matrix, None, "none", [], ""))
    return 2 * size**3 / min(timed(way, device) for way in ways for _ in range(10))


@dataclass(frozen=True)
class Arithmetic:
    """FLOP in one pass: for a token, and for each key that a token attends to."""

    token: int
    key: int

    @classmethod
    def of(cls, module) -> "Arithmetic":
        config, weights = module.config, module.get_output_embeddings().weight.numel()
        for name, weight in module.named_parameters():
            if ".layers." in name and weight.ndim > 1:
                weights += weight[: config.num_experts_per_tok].numel() if weight.ndim == 3 else weight.numel()
        return cls(2 * weights, 4 * config.num_hidden_layers * config.num_attention_heads * config.head_dim)

    def step(self, tokens: float, keys: float = 0) -> float:
        """One pass to sample and three to learn."""
        return 4 * (self.token * tokens + self.key * keys)
