"""The two halves of a step in this process, on token ids and without a run around them."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import torch
from gpu_workloads import Group, Workload
from random_model import random_module

from ramet.engines.base import Request
from ramet.engines.local.engine import LocalEngine
from ramet.engines.settings import GenerationSettings
from ramet.learner.base import LearnerJob
from ramet.learner.local import LocalLearner
from ramet.learner.passes import Objective
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.lora import new_adapter
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.model.settings import LoraSettings, ModelSettings
from ramet.records import Metrics, Sample, Sampling, Turn
from ramet.session.memory.plan import Demand, Gpus, Lengths, MemoryPlan, divide

ROLLOUTS = 8


def advantage(index: int) -> float:
    return index % 2 - 0.5


class Steps:
    def __init__(
        self, policy: Policy, end_ids: frozenset[int] = frozenset(), plan: MemoryPlan | None = None, **settings: object
    ) -> None:
        length, plan = policy.network.module.config.max_position_embeddings, plan or MemoryPlan(1)
        self.policy = policy
        self._engine = LocalEngine(
            policy, GenerationSettings(), context_length=length, end_ids=end_ids, decode=str, memory=plan.engine
        )
        if policy.masters:
            learning = LearnerSettings.model_validate({"optimizer": {"lr": 1e-6}, **settings})
            objective = Objective(LossSettings(), Sampling())
            self._learner = LocalLearner(policy, None, learning, objective, 1, plan.activations)

    @classmethod
    def with_defaults(cls, workload: Workload, device: str, gpu_gib: float | None = None) -> "Steps":
        """As a run would plan and load it, but with random weights that are made on the device."""
        skeleton = random_module(workload.shape, "meta", torch.float32)
        lora, on_cpu = LoraSettings() if workload.lora else None, device == "cpu"
        model = ModelSettings.model_construct(model_name=workload.shape, device="cpu" if on_cpu else "auto", lora=lora)
        job = LearnerJob(model, LearnerSettings(), LossSettings(), Sampling(), None, 1, Path())
        lengths = Lengths(skeleton.config.max_position_embeddings, required=1)
        gpus = Gpus.of_size(gpu_gib) if gpu_gib else Gpus.here()
        plan = divide(Demand(job, GenerationSettings(), lengths, shares_weights=True), skeleton, gpus)
        print(*plan.lines, sep="\n")

        module = random_module(workload.shape, device, torch.float32)
        adapter = new_adapter(module, lora, workload.shape) if lora else None
        return cls(Policy(Network(module), torch.float32 if on_cpu else torch.bfloat16, adapter=adapter), plan=plan)

    @property
    def computed_tokens(self) -> int:
        return self._engine.computed_tokens

    async def sample(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[Turn]:
        repeated = [tuple(prompt) for prompt in prompts for _ in range(ROLLOUTS)]
        requests = [Request(prompt, new_tokens, Sampling(), seed) for seed, prompt in enumerate(repeated)]
        return await asyncio.gather(*map(self._engine.generate, requests))

    async def roll_out(self, groups: Sequence[Group]) -> list[tuple[Turn, ...]]:
        """The turns of each rollout. They go in lockstep, as in a deterministic run."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        contexts = [group.prompt_ids for group in groups for _ in group.rollouts]
        by_turn = []
        for number in range(len(rollouts[0].answer_lengths)):
            requests = []
            for index, rollout in enumerate(rollouts):
                if number:
                    contexts[index] += (*by_turn[-1][index].token_ids, *rollout.tool_results[number - 1])
                seed = number * len(rollouts) + index
                requests.append(Request(contexts[index], rollout.answer_lengths[number], Sampling(), seed))
            by_turn.append(await asyncio.gather(*map(self._engine.generate, requests)))
        return list(zip(*by_turn, strict=True))

    async def learn(self, turns: Sequence[Turn]) -> Metrics:
        return await self.learn_rollouts([(turn,) for turn in turns])

    async def learn_rollouts(self, rollouts: Sequence[tuple[Turn, ...]]) -> Metrics:
        async with self._engine.updating(1):
            samples = [Sample(turns, 0.0, advantage(index)) for index, turns in enumerate(rollouts)]
            return (await self._learner.train(samples, 1)).metrics
