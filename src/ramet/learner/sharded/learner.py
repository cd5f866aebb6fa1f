"""One rank's part of the learner. Every rank is given every call, and all return the same."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ramet.learner.local import LocalLearner
from ramet.learner.memory import Activations
from ramet.learner.optimizer import STEM, Optimizer
from ramet.learner.passes import Objective
from ramet.learner.prefix import Prefixes
from ramet.learner.settings import LearnerSettings
from ramet.learner.sharded import shards
from ramet.learner.sharded.mesh import Mesh
from ramet.learner.sharded.source import write_model
from ramet.learner.tree import deal
from ramet.model.companions import Companions
from ramet.model.policy import Policy
from ramet.records import Sample

T = TypeVar("T")


class _ShardOptimizer(Optimizer):
    """AdamW is given plain shards, as dense weights and experts lie on meshes that no one kernel call may mix."""

    def apply(self, step: int) -> float:
        for name, weight in self._policy.masters.items():
            self._weights[name].grad = None if weight.grad is None else shards.own_part(weight.grad)
            weight.grad = None
        return super().apply(step)

    def save(self, folder: Path) -> None:
        masters = self._policy.masters
        state = {
            f"{name}/{part}": tensor if part == "step" else shards.like(masters[name], tensor)
            for name, part, tensor in self._state()
        }
        if state:
            shards.write(state, folder, STEM)

    def _own_weights(self) -> dict[str, Tensor]:
        return {name: shards.own_part(weight) for name, weight in self._policy.masters.items()}

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        return whole[shards.region_of(self._policy.masters[name])]

    def _norm(self) -> Tensor:
        squares = [
            weight.grad.norm().double().square() / shards.copies_of(self._policy.masters[name])
            for name, weight in self._weights.items()
            if weight.grad is not None
        ]
        total = torch.stack(squares).sum()
        dist.all_reduce(total)
        return total.sqrt().float()


class RankLearner(LocalLearner):
    _optimizer_type = _ShardOptimizer

    def __init__(
        self,
        policy: Policy,
        companions: Companions,
        settings: LearnerSettings,
        objective: Objective,
        total_steps: int,
        mesh: Mesh,
        activations: Activations | None = None,
    ) -> None:
        super().__init__(policy, companions, settings, objective, total_steps, activations)
        self._mesh = mesh

    def _save_model(self, folder: Path) -> None:
        write_model(self._policy, folder, torch.float32)
        shards.together(self._companions.save_pretrained if dist.get_rank() == 0 else None, folder)

    async def _within_memory(self, job: Callable[[], Awaitable[T]], samples: Sequence[Sample]) -> T:
        """A rank that runs out of memory leaves the others within a collective, so there is no second try."""
        return await job()

    def _own_batches(self, samples: Sequence[Sample], budget: int) -> list[list[int]]:
        return deal(samples, budget, self._mesh.settings.data_parallel_size)[self._mesh.data_rank]

    def _prefixes(self, batches: list[list[Sample]]) -> Prefixes:
        """None is kept, as a pass of its own would put this rank out of step with the others."""
        return Prefixes()

    async def _from_all(self, own: T) -> list[T]:
        found = [own] * self._mesh.settings.data_parallel_size
        await self._policy.compute(dist.all_gather_object, found, own, self._mesh.data_group)
        return found
