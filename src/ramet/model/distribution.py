"""The sampling distribution. The engine and the learner both take it from here, so they cannot disagree."""

import torch
from torch import Tensor

from ramet.records import Sampling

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
