"""Keeps the mismatch between sampler and learner measured under a lag.

It shows only in tokens that were sampled with the learner's present weights, and a sampler that runs ahead of the
learner leaves hardly any of those in a batch. Some are then sampled for the purpose, and never trained on.
"""

from collections.abc import Sequence

import numpy as np

from ramet.engines.base import Engine, Request
from ramet.learner.base import Learner
from ramet.records import Metrics, Sample, Sampling
from ramet.runtime.coroutines import all_of
from ramet.training.batch import BatchGroup

_PERIOD_STEPS = 10
_PROMPTS, _TOKENS = 4, 32


class MismatchProbe:
    def __init__(self, engine: Engine, learner: Learner, sampling: Sampling) -> None:
        self._engine = engine
        self._learner = learner
        self._sampling = sampling
        self._unmeasured_steps = 0

    def observe(self, metrics: Metrics) -> None:
        """A step's own."""
        if metrics["max_trajectory_age"] and (metrics["num_on_policy_tokens"] or 0) < _TOKENS:
            self._unmeasured_steps += 1
        else:
            self._unmeasured_steps = 0

    async def measure_if_due(self, entries: Sequence[BatchGroup]) -> Metrics:
        """On some of a step's prompts, before it is learned."""
        if self._unmeasured_steps + 1 < _PERIOD_STEPS:
            return {}
        self._unmeasured_steps = 0
        rollouts = [each for entry in entries for each in entry.record.completions if each.turns]
        first_turns = sorted((each.turns[0] for each in rollouts), key=lambda turn: -turn.num_sampled)
        # No longer than the reply that the prompt has had, which is known to fit the context.
        requests = [
            Request(turn.prompt_ids, min(turn.num_sampled, _TOKENS), self._sampling, seed)
            for seed, turn in enumerate(first_turns[:_PROMPTS])
        ]
        if not requests:
            return {}
        turns = await all_of(map(self._engine.generate, requests))
        samples = await self._learner.measure([Sample((turn,), reward=0.0) for turn in turns])
        gaps = np.concatenate([np.array(sample.prev_logprobs) - sample.logprobs for sample in samples])
        return {"on_policy_mult_prob_error": float(np.exp(np.abs(gaps)).mean()), "num_on_policy_tokens": len(gaps)}
