"""The log-probabilities of a tree's sampled tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ramet.learner.prefix import Prefix
from ramet.learner.tree import Tree
from ramet.model import distribution
from ramet.model.network import Network
from ramet.records import Sampling


class Logprobs(NamedTuple):
    policy: Tensor  # [sampled tokens], under the distribution that the sampler draws from
    unfiltered: Tensor  # [sampled tokens], before top-k and top-p


def tree_logprobs(network: Network, tree: Tree, prefix: Prefix | None, sampling: Sampling, chunk_size: int) -> Logprobs:
    """Logits are made once for each node that predicts a sampled token, and for `chunk_size` nodes at a time."""
    tree = tree.after(prefix.length) if prefix else tree
    nodes, rows = np.unique(tree.predictors, return_inverse=True)
    hidden = _hidden(network, tree, prefix).index_select(0, network.tensor(nodes))
    chunks = hidden.split(chunk_size)
    members = [np.flatnonzero(rows // chunk_size == index) for index in range(len(chunks))]
    parts = []
    for chunk, tokens in zip(chunks, members, strict=True):
        arguments = (chunk, network.tensor(rows[tokens] % chunk_size), network.tensor(tree.targets[tokens]))
        # The backward pass starts with the last chunk, which can therefore keep its logits. The rest are made again.
        if torch.is_grad_enabled() and chunk is not chunks[-1]:
            parts.append(checkpoint(_chunk_logprobs, network, sampling, *arguments, use_reentrant=False))
        else:
            parts.append(_chunk_logprobs(network, sampling, *arguments))
    in_order = torch.cat(parts, dim=1).index_select(1, network.tensor(np.argsort(np.concatenate(members))))
    return Logprobs(*in_order)


def _hidden(network: Network, tree: Tree, prefix: Prefix | None) -> Tensor:  # [nodes, width]
    token_ids = network.tensor(tree.token_ids)
    if network.shares:
        return network.on_tree(token_ids, network.attention(tree.runs, prefix.store() if prefix else None))
    return torch.cat([network.on_sequence(chain)[0] for chain in token_ids.split([run.length for run in tree.runs])])


def _chunk_logprobs(
    network: Network,
    sampling: Sampling,
    hidden: Tensor,  # [nodes, width]
    rows: Tensor,  # [tokens]
    targets: Tensor,  # [tokens]
) -> Tensor:  # [2, tokens]
    if not sampling.truncates:
        pick: Callable[..., Tensor] = _Picked.apply
        picked = pick(network.logits(hidden), sampling.temperature, rows, targets)
        return picked.expand(2, -1)
    logprobs = distribution.logprobs(network.logits(hidden), sampling.temperature)
    # Not `logprobs[rows, targets]`: its backward pass adds repeated entries in an order that varies between runs.
    unfiltered = logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)
    excluded = distribution.excluded(logprobs, sampling)
    kept = logprobs.masked_fill(excluded, -torch.inf).logsumexp(-1).index_select(0, rows)
    # A sampled token stays possible, even if rounding or an update has pushed it over the edge since.
    policy = unfiltered - torch.where(excluded[rows, targets], torch.logaddexp(kept, unfiltered), kept)
    return torch.stack([policy, unfiltered])


class _Picked(torch.autograd.Function):
    """The targets' log-probabilities. The one tensor of the logits' size that is kept becomes their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: float, rows: Tensor, targets: Tensor) -> Tensor:
        logprobs = distribution.logprobs(logits, temperature)
        ctx.temperature = temperature or 1
        ctx.save_for_backward(logprobs, rows, targets)
        return logprobs[rows, targets]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (logprobs, rows, targets), gradient = ctx.saved_tensors, gradient / ctx.temperature
        totals = gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient)
        of_logits = logprobs.exp_().mul_(-totals[:, None])
        of_logits.view(-1).index_add_(0, rows * logprobs.shape[1] + targets, gradient)
        return of_logits, None, None, None
