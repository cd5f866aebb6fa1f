"""The sampling distribution. The engine and the learner both take it from here, so they cannot disagree."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ramet.model.devices import upload
from ramet.records import Sampling

BUCKET = 256
COUNTERS_PER_DRAW = 1 << 16
"""More than any vocabulary needs: one for each bucket, and one for each token of a bucket."""
SPLITMIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
"""The constants of SplitMix64, whose n-th number can be computed from n alone."""

_FIRST_GUESS = 256


def logprobs(logits: Tensor, temperature: float) -> Tensor:  # [rows, vocabulary]
    """Log-probabilities before top-k and top-p. Greedy decoding reports those of temperature 1."""
    return (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)


@torch.no_grad()
def excluded(logprobs: Tensor, sampling: Sampling) -> Tensor:  # [rows, vocabulary]
    """Which tokens top-k and then top-p rule out. Tokens that tie with the last one kept are kept too."""
    vocabulary = logprobs.shape[-1]
    if sampling.top_k is not None:
        best = logprobs.topk(min(sampling.top_k, vocabulary)).values
        mass = best.softmax(-1).cumsum(-1)
    else:
        # The nucleus is nearly always small, and sorting a whole vocabulary costs as much as a decoding step.
        count = _FIRST_GUESS
        while True:
            best = logprobs.topk(min(count, vocabulary)).values
            mass = best.exp().cumsum(-1)
            if count >= vocabulary or bool((mass[:, -1] >= sampling.top_p).all()):
                break
            count *= 16
    if sampling.top_p == 1:
        return logprobs < best[:, -1:]
    last = (mass[:, :-1] < sampling.top_p).sum(-1, keepdim=True)
    return logprobs < best.gather(-1, last)


def draw(
    logits: Tensor,  # [distinct nodes, vocabulary]
    temperature: float,
    rows: Tensor,  # [sequences], each one's row of the logits
    counters: Tensor,  # [sequences], where each one's random numbers start
) -> Tensor:  # float32 [sequences, 2]
    """A token for each sequence, and its log-probability.

    It picks a bucket of the vocabulary and then a token in it, each by the Gumbel-max trick. Unlike a search in
    cumulative sums, that almost never picks another token when a batch's shape changes the rounding. Two levels need a
    few hundred random numbers, where one level needs one for each token.
    """
    scores = logprobs(logits.float(), temperature)
    if temperature == 0:
        tokens = logits.argmax(-1)[rows]
    else:
        spare = -scores.shape[-1] % BUCKET
        buckets = (pad(scores, (0, spare), value=-torch.inf) if spare else scores).unflatten(-1, (-1, BUCKET))
        noise = _gumbel(counters.cpu().numpy()[:, None] + np.arange(BUCKET + buckets.shape[1]))
        inner, outer = upload(noise, logits.device, torch.float64).tensor_split([BUCKET], dim=1)
        bucket = (buckets.exp().sum(-1).log()[rows] + outer).argmax(-1)
        tokens = bucket * BUCKET + (buckets[rows, bucket] + inner).argmax(-1)
    return torch.stack([tokens.float(), scores[rows, tokens]], dim=1)


def _gumbel(counters: NDArray[np.int64]) -> NDArray[np.float64]:
    step, first_factor, second_factor = map(np.uint64, SPLITMIX)
    bits = counters.astype(np.uint64) * step
    bits = (bits ^ (bits >> 30)) * first_factor
    bits = (bits ^ (bits >> 27)) * second_factor
    bits ^= bits >> 31
    uniform = ((bits >> 12).astype(np.float64) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))


def target_logprobs(
    logits: Tensor,  # [nodes, vocabulary]
    temperature: float,
    rows: Tensor,  # [pairs]
    targets: Tensor,  # [pairs]; no row has the same one twice
) -> Tensor:  # float32 [pairs]
    """The log-probability of each target in its row, before top-k and top-p."""
    result: Tensor = _TargetLogprobs.apply(logits.float(), temperature, rows, targets)  # type: ignore[no-untyped-call]
    return result


class _TargetLogprobs(torch.autograd.Function):
    """The one tensor of the logits' size that is kept becomes their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: float, rows: Tensor, targets: Tensor) -> Tensor:
        scores = logprobs(logits, temperature)
        ctx.temperature = temperature or 1
        ctx.save_for_backward(scores, rows, targets)
        return scores[rows, targets]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scores, rows, targets = ctx.saved_tensors
        gradient = gradient / ctx.temperature
        totals = gradient.new_zeros(len(scores)).index_add_(0, rows, gradient)
        grad_logits = scores.exp_().mul_(-totals[:, None])
        grad_logits.view(-1).index_add_(0, rows * scores.shape[1] + targets, gradient)
        return grad_logits, None, None, None
