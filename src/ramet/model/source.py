"""The learner's side of weight sync: how an engine with its own copy of the weights gets new ones."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ramet.model import buckets
from ramet.model.buckets import Bucket
from ramet.model.loading import write_weights
from ramet.model.policy import Policy

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Gpu:
    node: str | None
    """Ray's id of its node, or None on this machine."""
    name: str
    """As in `CUDA_VISIBLE_DEVICES`."""


def gpus_at(device: torch.device, node: str | None) -> list[Gpu]:
    """The GPU that this process knows as `device`, if it is one."""
    if device.type != "cuda":
        return []
    index = device.index or 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [Gpu(node, visible.split(",")[index] if visible else str(index))]


class WeightSender(Protocol):
    async def snapshot(self) -> Mapping[str, Tensor]:
        """The learner's weights that training changes, in the type that it computes in."""


class WeightSource(Protocol):
    """Weights come in the Hugging Face layout and in the learner's compute dtype.

    The learner may be other processes, so whatever is passed in or out must be picklable.
    """

    @property
    def is_adapter(self) -> bool: ...

    @property
    def gpus(self) -> Sequence[Gpu]:
        """The GPUs that the learner holds, in the order of its ranks."""

    async def write(self, folder: Path) -> None:
        """Write the model, or its adapter alone."""

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token after the first."""

    async def buckets(self) -> list[Bucket]:
        """All of the model, in the order in which to send it."""

    async def use_bucket(self, bucket: Bucket, consumer: Callable[[Tensor], T], ranks: Sequence[int]) -> list[T]:
        """Gather the bucket once. Each of `ranks` packs it on its device, and gives the bytes to `consumer`."""

    async def call(self, function: Callable[[], T]) -> T:
        """Call the function in the first rank, on the thread that `use_bucket` uses."""

    async def free_memory(self) -> None:
        """Give back the GPU memory that no tensor is using."""


class PolicySource:
    """A `WeightSource` in this process."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.is_adapter = policy.adapter is not None
        self.gpus = gpus_at(policy.network.device, None)

    async def write(self, folder: Path) -> None:
        await self._policy.compute(write_weights, self._policy, folder)

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return await self._policy.compute(self._policy.logprobs, token_ids)

    async def buckets(self) -> list[Bucket]:
        module = self._policy.network.module
        return buckets.cut(module, module.dtype)

    async def use_bucket(self, bucket: Bucket, consumer: Callable[[Tensor], T], ranks: Sequence[int]) -> list[T]:
        def use() -> T:
            network = self._policy.network
            state = network.module.state_dict()
            weights = [(name, state[name]) for name in bucket.weights]
            return consumer(buckets.pack(network.module, bucket, weights, network.device))

        return [await self._policy.compute(use)]

    async def call(self, function: Callable[[], T]) -> T:
        return await self._policy.compute(function)

    async def free_memory(self) -> None:
        await self._policy.compute(torch.cuda.empty_cache)
