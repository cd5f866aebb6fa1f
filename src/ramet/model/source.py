"""The learner's side of weight sync: how an engine with its own copy of the weights gets new ones."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ramet.model import layout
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

    async def manifest(self) -> list[layout.TensorSpec]:
        """The names, dtypes and shapes of the tensors that `stream_weights` streams, in its order."""

    async def stream_weights(self, consumer: Callable[[Iterator[tuple[str, Tensor]]], T]) -> T:
        """Stream the weights to `consumer` in the learner's first process. One is whole on its device at a time."""

    async def call(self, function: Callable[[], T]) -> T:
        """Call the function in the process, and on the thread, that `stream_weights` uses."""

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

    async def manifest(self) -> list[layout.TensorSpec]:
        return layout.manifest(self._policy.network.module, self._policy.weights().items())

    async def stream_weights(self, consumer: Callable[[Iterator[tuple[str, Tensor]]], T]) -> T:
        weights = layout.published(self._policy.network.module, self._policy.weights().items())
        return await self._policy.compute(consumer, weights)

    async def call(self, function: Callable[[], T]) -> T:
        return await self._policy.compute(function)

    async def free_memory(self) -> None:
        await self._policy.compute(torch.cuda.empty_cache)
