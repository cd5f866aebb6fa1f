"""Draws tokens, each from its own sequence's random stream."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ramet.model import distribution
from ramet.records import Sampling

_BUCKET = 256


def draw(
    logits: Tensor,  # [distinct nodes, vocabulary]
    rows: Tensor,  # [sequences], each one's row of the logits
    streams: list[np.random.Generator],
    sampling: Sampling,
) -> tuple[list[int], list[float]]:
    """One token for each sequence, and its log-probability under the distribution that it was drawn from."""
    logprobs = distribution.logprobs(logits, sampling.temperature)
    if sampling.truncates:
        logprobs = logprobs.masked_fill(distribution.excluded(logprobs, sampling), -torch.inf).log_softmax(-1)
    tokens = logits.argmax(-1)[rows] if sampling.temperature == 0 else _gumbel_max(logprobs, rows, streams)
    return tokens.tolist(), logprobs[rows, tokens].tolist()


def _gumbel_max(logprobs: Tensor, rows: Tensor, streams: list[np.random.Generator]) -> Tensor:
    """Pick a bucket of the vocabulary and then a token in it, each by the Gumbel-max trick.

    Unlike a search in cumulative sums, this almost never picks another token when a batch's shape changes the
    rounding. Two levels need a few hundred random numbers, where one level needs one for each token.
    """
    if spare := -logprobs.shape[-1] % _BUCKET:
        logprobs = pad(logprobs, (0, spare), value=-torch.inf)
    buckets = logprobs.unflatten(-1, (-1, _BUCKET))
    noise = np.stack([stream.gumbel(size=buckets.shape[1] + _BUCKET) for stream in streams])
    outer, inner = torch.from_numpy(noise).to(logprobs.device).split([buckets.shape[1], _BUCKET], dim=1)
    bucket = (buckets.exp().sum(-1).log()[rows] + outer).argmax(-1)
    tokens: Tensor = bucket * _BUCKET + (buckets[rows, bucket] + inner).argmax(-1)
    return tokens
