"""The log-probabilities of a tree's sampled tokens."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ramet.learner.tree import Tree
from ramet.model import distribution
from ramet.model.attention import TreeAttention
from ramet.model.network import Network
from ramet.records import Sampling


class Logprobs(NamedTuple):
    policy: Tensor  # [sampled tokens], under the distribution that the sampler draws from
    unfiltered: Tensor  # [sampled tokens], before top-k and top-p


def tree_logprobs(network: Network, tree: Tree, sampling: Sampling, chunk_size: int) -> Logprobs:
    """Logits are made once for each node that predicts a sampled token, and for `chunk_size` nodes at a time."""
    nodes, rows = np.unique(tree.predictors, return_inverse=True)
    hidden = _hidden(network, tree).index_select(0, network.tensor(nodes))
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


def _hidden(network: Network, tree: Tree) -> Tensor:  # [nodes, width]
    token_ids = network.tensor(tree.token_ids)
    if network.shares:
        return network.on_tree(token_ids, TreeAttention(tree.runs, network.device))
    return torch.cat([network.on_sequence(chain)[0] for chain in token_ids.split([run.length for run in tree.runs])])


def _chunk_logprobs(
    network: Network,
    sampling: Sampling,
    hidden: Tensor,  # [nodes, width]
    rows: Tensor,  # [tokens]
    targets: Tensor,  # [tokens]
) -> Tensor:  # [2, tokens]
    logprobs = distribution.logprobs(network.logits(hidden), sampling.temperature)
    # Not `logprobs[rows, targets]`: its backward pass adds repeated entries in an order that varies between runs.
    policy = unfiltered = logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)
    if sampling.truncates:
        excluded = distribution.excluded(logprobs, sampling)
        kept = logprobs.masked_fill(excluded, -torch.inf).logsumexp(-1).index_select(0, rows)
        # A sampled token stays possible, even if rounding or an update has pushed it over the edge since.
        policy = unfiltered - torch.where(excluded[rows, targets], torch.logaddexp(kept, unfiltered), kept)
    return torch.stack([policy, unfiltered])
