"""Tries each of a GPU's fast paths against the plain one, at the model's widths and in its compute dtype.

A path that disagrees or raises is switched off with a warning, and the plain one takes its place. The plain side
computes in float32, from the same rounded inputs.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from ramet.errors import describe
from ramet.model import distribution, fusion
from ramet.model.attention import Attention, AttentionOptions, Reach, Segment, TreeAttention
from ramet.model.devices import is_gpu, selected, upload
from ramet.model.flash import FlashAttention
from ramet.model.layers import Forwards, computing_with, rotated
from ramet.model.network import AttentionShape, FastPaths, Network

logger = logging.getLogger(__name__)

DTYPES = {torch.bfloat16, torch.float16}
"""FlashAttention and the tensor cores take no others, so float32 keeps to the plain paths."""
TOLERANCE = 0.02
"""The relative error allowed in a row of a result. Rounding to bfloat16 takes up to 60% of it."""
_WHOLE_MODEL_TOLERANCE = 0.1
_TOKENS = 37


def find_fast_paths(network: Network, *, kernels: bool = True) -> FastPaths:
    """Without `kernels`, which cannot read tensors that are split across ranks, only FlashAttention is tried."""
    if not is_gpu(network.device):
        return FastPaths()
    # It plans anew for each shape, which takes longer than a pass, and ours change with every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with selected(network.device):
        with torch.no_grad():
            expected = network.on_chain(network.trial_ids)
        if expected.dtype not in DTYPES:
            return FastPaths()
        trials = _Trials(network, expected.dtype)
        paths = FastPaths(flash=network.runs_trees and passes("FlashAttention", trials.flash))
        if kernels:
            head = passes("The fused log-probability head", trials.head)
            paths = replace(paths, triton=True, head=head, forwards=trials.fused_layers())
        if passes("Every fast path", partial(_whole_model, network, paths, expected), _WHOLE_MODEL_TOLERANCE):
            return paths
        return FastPaths()


def passes(name: str, errors: Callable[[], Iterable[float]], tolerance: float = TOLERANCE) -> bool:
    try:
        wrong = [error for error in errors() if not error <= tolerance]
        problem = f"it was off by {wrong[0]:.0%}" if wrong else None
    except Exception as error:
        problem = f"it failed ({describe(error):.300})"
    if problem:
        logger.warning("%s is switched off: in a trial, %s. The plain path is right, but slower.", name, problem)
    return problem is None


def row_error(found: Tensor, expected: Tensor) -> float:
    """The error of the worst row, relative to its own size plus the mean one."""
    sizes = expected.detach().float().norm(dim=-1)
    errors = (found.detach().float() - expected.detach().float()).norm(dim=-1)
    return float((errors / (sizes + sizes.mean())).max())


def random_tensor(shape: Sequence[int], device: torch.device, dtype: torch.dtype, seed: int) -> Tensor:
    return upload(np.random.default_rng(seed).standard_normal(shape, np.float32), device, dtype)


def trial_options(network: Network, shape: AttentionShape) -> Iterator[AttentionOptions]:
    """What the model's layers ask of their attention, at sizes that a few hundred random tokens show."""
    scale = 0.7 * shape.width**-0.5
    for kind in network.attention_kinds:
        softcap = 0.5 if kind.is_capped else None
        sinks = 3 + random_tensor([shape.heads], network.device, shape.dtype, 7) if kind.has_sinks else None
        reaches = [Reach(chunk=90)] if kind.is_chunked else [Reach(), Reach(window=50)]
        for reach in reaches:
            yield AttentionOptions(scale, reach, softcap, sinks)


@torch.no_grad()
def _whole_model(network: Network, paths: FastPaths, expected: Tensor) -> Iterator[float]:
    """Shows whether the paths fit where the model calls them."""
    plain = network.fast
    network.fast = paths
    try:
        with computing_with(paths.forwards):
            found = network.on_chain(network.trial_ids)
    finally:
        network.fast = plain
    yield row_error(found.flatten(), expected.flatten())


def _attend(
    attention: Attention,
    options: AttentionOptions,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sink_shifts: Tensor | None = None,
) -> Tensor:
    """The gradient of `sink_shifts` is that of the sinks."""
    if options.sinks is not None and sink_shifts is not None:
        options = replace(options, sinks=options.sinks + sink_shifts)
    return attention(None, query, key, value, options)


class _Trials:
    """Each yields the errors of a path's results and gradients."""

    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        self._network = network
        self._device = network.device
        self._dtype = dtype
        self._shapes = set(network.attention_shapes()) if network.runs_trees else set()

    def fused_layers(self) -> Forwards:
        module = self._network.module
        forwards: dict[Any, Any] = {}
        norms, mlps = fusion.norm_forwards(module), fusion.mlp_forwards(module)
        rotaries = fusion.rotary_forwards(module) if self._network.runs_trees else {}
        if norms and passes("The fused RMS norm", partial(self.norm, norms)):
            forwards |= norms
        if mlps and passes("The fused gated MLP", self.swiglu):
            forwards |= mlps
        if rotaries and passes("The fused rotary embedding", self.rotary):
            forwards |= rotaries
        return forwards

    def flash(self) -> Iterator[float]:
        runs = [Segment(np.arange(220), 220), Segment(np.r_[:150, 220], 1), Segment(np.r_[:40, 221:254], 33)]
        fast, plain = FlashAttention(runs, self._device), TreeAttention(runs, self._device)
        for shape in self._shapes:
            shapes = [
                (254, shape.heads, shape.width),
                (254, shape.kv_heads, shape.width),
                (254, shape.kv_heads, shape.value_width),
            ]
            for options in trial_options(self._network, shape):
                of_sinks = [] if options.sinks is None else [options.sinks.shape]
                ways = partial(_attend, fast, options), partial(_attend, plain, options)
                yield from self._compare(*ways, *shapes, *of_sinks)

    def norm(self, layers: Iterable[Any]) -> Iterator[float]:
        from ramet.model.kernels import norm

        for width in {len(layer.weight) for layer in layers}:
            yield from self._compare(
                partial(norm.rms_norm, epsilon=0.25, offset=1.0),
                lambda rows, weight: rms_norm(rows, weight.shape, 1 + weight, 0.25),
                (_TOKENS, width),
                (width,),
            )

    def swiglu(self) -> Iterator[float]:
        from ramet.model.kernels.swiglu import swiglu

        yield from self._compare(swiglu, lambda gate, up: silu(gate) * up, (_TOKENS, 80), (_TOKENS, 80))

    def rotary(self) -> Iterator[float]:
        from ramet.model.kernels.rotary import rotate

        for shape in self._shapes:
            cos, sin = (self._random((1, _TOKENS, shape.width), seed) for seed in (8, 9))
            for heads in (shape.heads, shape.kv_heads):
                fast, plain = partial(rotate, cos=cos, sin=sin), partial(rotated, cos=cos, sin=sin)
                yield from self._compare(fast, plain, (1, heads, _TOKENS, shape.width))

    def head(self) -> Iterator[float]:
        from ramet.model.kernels import head

        vocabulary = self._network.vocabulary
        rows, targets = upload([[0, 0, 1, 2], [1, vocabulary - 1, 1, vocabulary // 2]], self._device)
        fast = partial(head.target_logprobs, temperature=0.3, rows=rows, targets=targets)
        plain = partial(distribution.target_logprobs, temperature=0.3, rows=rows, targets=targets)
        yield from self._compare(fast, plain, (3, vocabulary))
        # A small share of a log-probability is a large one of the probability.
        logits = self._random((3, vocabulary), 0)
        yield float((fast(logits) - plain(logits)).abs().max())

    def _random(self, shape: Sequence[int], seed: int) -> Tensor:
        return random_tensor(shape, self._device, self._dtype, seed)

    def _compare(
        self, fast: Callable[..., Tensor], plain: Callable[..., Tensor], *shapes: Sequence[int]
    ) -> list[float]:
        inputs = [self._random(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)]
        exact = [each.detach().float().requires_grad_() for each in inputs]
        with torch.enable_grad():
            found, expected = fast(*inputs), plain(*exact)
        direction = self._random(expected.shape, len(shapes))
        gradients = torch.autograd.grad(found, inputs, direction.to(found.dtype))
        expected_gradients = torch.autograd.grad(expected, exact, direction.float())
        return list(map(row_error, (found, *gradients), (expected, *expected_gradients)))
