"""A model that is not trained, and only says how likely given tokens are. It too computes a shared token once."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ramet.learner.fused import fused_forwards
from ramet.learner.logprobs import hidden_states
from ramet.learner.prefix import Prefixes
from ramet.learner.tree import cut, pack, shared_prefixes
from ramet.model import distribution
from ramet.model.attention import Indices
from ramet.model.devices import is_gpu
from ramet.model.layers import computing_with
from ramet.model.policy import Policy
from ramet.records import Sample, TeacherScores

_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 16384
_CHUNK_SIZE = 256


class FrozenModel:
    """Its top tokens are among the first `vocabulary` ids, since a model's head may be padded beyond its tokenizer."""

    def __init__(self, policy: Policy, vocabulary: int) -> None:
        self._policy = policy
        self._network = policy.network
        self.vocabulary = policy.network.vocabulary
        self._unpadded = min(vocabulary, self.vocabulary)
        self._forwards = {**fused_forwards(policy.network.module), **policy.network.fast.forwards}

    async def score(
        self, samples: Sequence[Sample], temperature: float, top_k: int | None, on_progress: Callable[[int], None]
    ) -> list[TeacherScores]:
        network = self._network
        budget = _GPU_BATCH_TOKENS if is_gpu(network.device) else _CPU_BATCH_TOKENS
        batches = cut(samples, budget, share=network.runs_trees)
        members = [[samples[index] for index in batch] for batch in batches]
        found: dict[int, TeacherScores] = {}
        with closing(Prefixes(shared_prefixes(members) if network.runs_prefix_passes else ())) as prefixes:
            for batch, each in zip(batches, members, strict=True):
                scores = await self._policy.compute(self._score_batch, each, prefixes, temperature, top_k)
                found.update(zip(batch, scores, strict=True))
                on_progress(len(found))
        return [found[index] for index in range(len(samples))]

    async def measure(self, samples: Sequence[Sample]) -> list[Sample]:
        """As a learner measures demonstrations."""
        scored = zip(samples, await self.score(samples, 1.0, None, lambda _: None), strict=True)
        return [replace(sample, prev_logprobs=tuple(scores.logprobs.tolist())) for sample, scores in scored]

    @torch.no_grad()
    def _score_batch(
        self, samples: list[Sample], prefixes: Prefixes, temperature: float, top_k: int | None
    ) -> list[TeacherScores]:
        network = self._network
        tree = pack(samples, share=network.runs_trees)
        with computing_with(self._forwards):
            prefix = prefixes.longest("frozen", network)
            tree = tree.after(prefix.length) if prefix else tree
            hidden = hidden_states(network, tree, prefix)
            prefixes.advance()
            columns = self._columns(hidden, tree.predictors, tree.targets, temperature, top_k)
        ends = np.cumsum([sample.num_sampled for sample in samples])[:-1]
        parts = [np.split(column.cpu().numpy(), ends) for column in columns]
        return [TeacherScores(*own) for own in zip(*parts, strict=True)]

    def _columns(
        self, hidden: Tensor, predictors: Indices, targets: Indices, temperature: float, top_k: int | None
    ) -> list[Tensor]:
        """Each target's log-probability and, if asked, the ids and log-probabilities of the top tokens in its place."""
        tensor = self._network.tensor
        nodes, rows = np.unique(predictors, return_inverse=True)
        sampled = hidden.new_empty(len(targets), dtype=torch.float32)
        tops = []
        for number, chunk in enumerate(hidden[tensor(nodes)].split(_CHUNK_SIZE)):
            logprobs = distribution.logprobs(self._network.logits(chunk).float(), temperature)
            own = np.flatnonzero(rows // _CHUNK_SIZE == number)
            sampled[tensor(own)] = logprobs[tensor(rows[own] % _CHUNK_SIZE), tensor(targets[own])]
            if top_k:
                tops.append(logprobs[:, : self._unpadded].topk(min(top_k, self._unpadded)))
        if not tops:
            return [sampled]
        values, ids = (torch.cat(column)[tensor(rows)] for column in zip(*tops, strict=True))
        return [sampled, ids, values]
