"""The learner's weights, as they are offered to an engine that has a copy of its own."""

import os
from collections.abc import Callable, Iterator, Sequence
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
    """Ray's id of its node, or null on this machine."""
    name: str
    """As in `CUDA_VISIBLE_DEVICES`."""


def gpus_at(device: torch.device, node: str | None) -> list[Gpu]:
    """The GPU that this process knows as `device`, if it is one."""
    if device.type != "cuda":
        return []
    index, visible = device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    return [Gpu(node, visible.split(",")[index] if visible else str(index))]


class WeightSource(Protocol):
    """Weights come in the Hugging Face layout and in the type that the learner computes in.

    The learner may be other processes, so whatever is passed in or out must be picklable.
    """

    @property
    def is_adapter(self) -> bool: ...

    @property
    def gpus(self) -> Sequence[Gpu]:
        """Those that the learner holds, in the order of its ranks."""

    async def write(self, folder: Path) -> None:
        """The model, or its adapter alone."""

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """Of each token after the first."""

    async def manifest(self) -> list[layout.TensorMapping]:
        """What `stream_weights` gives, in its order."""

    async def stream_weights(self, taker: Callable[[Iterator[tuple[str, Tensor]]], T]) -> T:
        """Call `taker` in the learner's first process, with whole tensors that are on its device one at a time."""

    async def call(self, function: Callable[[], T]) -> T:
        """In the process, and on the thread, that `stream_weights` uses."""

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

    async def manifest(self) -> list[layout.TensorMapping]:
        return layout.manifest(self._policy.network.module, self._policy.weights().items())

    async def stream_weights(self, taker: Callable[[Iterator[tuple[str, Tensor]]], T]) -> T:
        return await self._policy.compute(
            taker, layout.published(self._policy.network.module, self._policy.weights().items())
        )

    async def call(self, function: Callable[[], T]) -> T:
        return await self._policy.compute(function)

    async def free_memory(self) -> None:
        await self._policy.compute(torch.cuda.empty_cache)
