"""The log-probabilities of a tree's sampled tokens."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet.learner import sliced_head
from ramet.learner.prefix import Prefix
from ramet.learner.tree import Tree
from ramet.model import distribution
from ramet.model.attention import Indices
from ramet.model.context import ContextParallelNetwork
from ramet.model.layers import checkpointed
from ramet.model.network import Network
from ramet.records import Sampling


class Logprobs(NamedTuple):
    policy: Tensor  # [sampled tokens], under the distribution that the sampler draws from
    unfiltered: Tensor  # [sampled tokens], before top-k and top-p
    others: Tensor  # [the tree's further targets], also unfiltered
    entropy: Tensor | None  # [sampled tokens], of the unfiltered distribution


class Scoring(NamedTuple):
    """How hidden states become log-probabilities."""

    sampling: Sampling
    chunk_size: int
    keep_logits: bool
    with_entropy: bool
    sliceable_weight: Tensor | None
    """As `sliced_head` gives it."""


def tree_logprobs(network: Network, tree: Tree, prefix: Prefix | None, scoring: Scoring) -> Logprobs:
    """Logits are made once for each node that predicts a sampled token, and for `chunk_size` nodes at a time."""
    tree = tree.after(prefix.length) if prefix else tree
    hidden = hidden_states(network, tree, prefix)
    compute = partial(_target_logprobs, network, hidden, scoring)
    if isinstance(network, ContextParallelNetwork):
        values = network.from_owners(compute, tree.predictors, tree.targets)
    else:
        values = compute(tree.predictors, tree.targets)
    sampled, others = values.tensor_split([tree.num_sampled], dim=1)
    return Logprobs(sampled[0], sampled[1], others[1], sampled[2] if scoring.with_entropy else None)


def hidden_states(network: Network, tree: Tree, prefix: Prefix | None) -> Tensor:  # [nodes, width]
    """Under context parallelism, those of this rank's nodes."""
    if network.runs_trees:
        attention = network.attention(tree.runs, prefix.store() if prefix else None)
        mixing = network.mixing(tree.runs, prefix.state if prefix else None)
        forward = network.on_own_nodes if isinstance(network, ContextParallelNetwork) else network.on_tree
        with network.replaying(tree.routes):
            return forward(network.tensor(tree.token_ids), attention, mixing)
    # The chains are padded at their ends, which no token of a causal model sees.
    lengths = np.array([run.length for run in tree.runs])
    is_token = np.arange(lengths.max()) < lengths[:, None]
    batch = np.full(is_token.shape, network.trial_ids[0])
    batch[is_token] = tree.token_ids
    # Padding takes the routes of the token before it.
    routes = None if tree.routes is None else tree.routes[is_token.cumsum() - 1]
    with network.replaying(routes):
        hidden = network.on_batch(network.tensor(batch))[0].flatten(0, 1)
    return hidden.index_select(0, network.tensor(np.flatnonzero(is_token)))


def _target_logprobs(
    network: Network,
    hidden: Tensor,  # [nodes, width]
    scoring: Scoring,
    predictors: Indices,  # [targets]
    targets: Indices,  # [targets]
) -> Tensor:  # [2, targets], or [3, targets] with the entropy
    chunk_size = scoring.chunk_size
    # Siblings that sampled the same token after the same node make one pair.
    pairs, pair_of_token = np.unique(predictors << 32 | targets, return_inverse=True)
    nodes, rows = np.unique(pairs >> 32, return_inverse=True)
    chunks = hidden.index_select(0, network.tensor(nodes)).split(chunk_size)
    pairs_per_chunk = np.bincount(rows // chunk_size).tolist()
    indices = network.tensor([rows % chunk_size, pairs & 0xFFFFFFFF]).split(pairs_per_chunk, 1)
    parts = []
    for chunk, (chunk_rows, chunk_targets) in zip(chunks, indices, strict=True):
        # The backward pass starts with the last chunk, which can therefore keep its logits. The rest are made again.
        compute = _chunk_logprobs if scoring.keep_logits or chunk is chunks[-1] else checkpointed(_chunk_logprobs)
        parts.append(compute(network, scoring, chunk, chunk_rows, chunk_targets))
    return torch.cat(parts, dim=1).index_select(1, network.tensor(pair_of_token))


def _chunk_logprobs(
    network: Network,
    scoring: Scoring,
    hidden: Tensor,  # [nodes, width]
    rows: Tensor,  # [pairs]
    targets: Tensor,  # [pairs]
) -> Tensor:  # [2, pairs], or [3, pairs] with the entropy
    sampling = scoring.sampling
    if not sampling.truncates and not scoring.with_entropy:
        return _of_targets_alone(network, scoring, hidden, rows, targets).expand(2, -1)
    logprobs = distribution.logprobs(network.logits(hidden).float(), sampling.temperature)
    # Not `logprobs[rows, targets]`: its backward pass adds repeated entries in an order that varies between runs.
    unfiltered = logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)
    policy = unfiltered
    if sampling.truncates:
        excluded = distribution.excluded(logprobs, sampling)
        kept = logprobs.masked_fill(excluded, -torch.inf).logsumexp(-1).index_select(0, rows)
        # A sampled token stays possible, even if rounding or an update has pushed it over the edge since.
        policy = unfiltered - torch.where(excluded[rows, targets], torch.logaddexp(kept, unfiltered), kept)
    if not scoring.with_entropy:
        return torch.stack([policy, unfiltered])
    entropy = -(logprobs.exp() * logprobs.nan_to_num(neginf=0.0)).sum(-1)
    return torch.stack([policy, unfiltered, entropy.index_select(0, rows)])


def _of_targets_alone(network: Network, scoring: Scoring, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    temperature = scoring.sampling.temperature
    target_logprobs = distribution.target_logprobs
    if network.fast.head:
        from ramet.model.kernels.head import target_logprobs
    elif scoring.sliceable_weight is not None:
        return sliced_head.target_logprobs(scoring.sliceable_weight, hidden, temperature, rows, targets)
    return target_logprobs(network.logits(hidden), temperature, rows, targets)
