"""The two halves of a step in this process, on token ids and without a run around them."""

import asyncio
from collections.abc import Sequence

from ramet.engines.base import Request
from ramet.engines.local.engine import LocalEngine
from ramet.engines.settings import GenerationSettings
from ramet.learner.local import LocalLearner
from ramet.learner.passes import Objective
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.policy import Policy
from ramet.records import Metrics, Sample, Sampling, Turn

ROLLOUTS = 8


def advantage(index: int) -> float:
    return index % 2 - 0.5


class Steps:
    def __init__(self, policy: Policy, end_ids: frozenset[int] = frozenset(), **settings: object) -> None:
        length = policy.network.module.config.max_position_embeddings
        self._engine = LocalEngine(policy, GenerationSettings(), context_length=length, end_ids=end_ids, decode=str)
        if policy.masters:
            learning = LearnerSettings.model_validate({"optimizer": {"lr": 1e-6}, **settings})
            self._learner = LocalLearner(policy, None, learning, Objective(LossSettings(), Sampling()), 1)

    async def sample(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[Turn]:
        repeated = [tuple(prompt) for prompt in prompts for _ in range(ROLLOUTS)]
        requests = [Request(prompt, new_tokens, Sampling(), seed) for seed, prompt in enumerate(repeated)]
        return await asyncio.gather(*map(self._engine.generate, requests))

    async def learn(self, turns: Sequence[Turn]) -> Metrics:
        async with self._engine.updating(1):
            samples = [Sample((turn,), 0.0, advantage(index)) for index, turn in enumerate(turns)]
            return (await self._learner.train(samples, 1)).metrics
