"""One rank's part of the learner. Every rank is given every call, with its own share of the samples."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ramet.learner.memory import Activations
from ramet.learner.optimizer import STEM, Optimizer
from ramet.learner.passes import Objective
from ramet.learner.settings import LearnerSettings
from ramet.learner.sharded import shards
from ramet.learner.sharded.source import write_model
from ramet.learner.sharded.votes import Votes
from ramet.learner.worker import Worker
from ramet.model.companions import Companions
from ramet.model.policy import Policy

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


class RankWorker(Worker):
    _optimizer_type = _ShardOptimizer
    _is_sharded = True

    def __init__(
        self,
        policy: Policy,
        companions: Companions,
        settings: LearnerSettings,
        objective: Objective,
        total_steps: int,
        activations: Activations | None = None,
    ) -> None:
        super().__init__(policy, companions, settings, objective, total_steps, activations)
        self._modules = [network.module for network in (policy.network, objective.reference) if network]
        self._votes = Votes()

    def _save_model(self, folder: Path) -> None:
        write_model(self._policy, folder, torch.float32)
        shards.together(self._companions.save_pretrained if dist.get_rank() == 0 else None, folder)

    async def _within_memory(self, job: Callable[[], Awaitable[T]]) -> T:
        """If it raises `OutOfMemoryError` on one rank, it does on all."""
        if not hasattr(FSDPModule, "reset_iter_state"):  # Older versions of torch cannot go on after a failed pass.
            return await job()

        async def together() -> T:
            with self._votes.before_collectives():
                result = await job()
            await self._policy.compute(self._votes.finish)
            return result

        return await super()._within_memory(together)

    def _discard_pass(self) -> None:
        self._votes.give_up()
        for module in self._modules:
            module.zero_grad()  # Of the weights that are gathered, which the module lists only until it is reset.
            module.reset_iter_state()
        super()._discard_pass()
