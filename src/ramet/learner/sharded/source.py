"""A rank's part in offering the sharded weights to an engine."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ramet.learner.sharded import shards
from ramet.model import layout, lora
from ramet.model.loading import save_configs
from ramet.model.policy import Policy

T = TypeVar("T")
Outcome: TypeAlias = tuple[T | None, Exception | None]

COPY_STEM = "weights"


class RankSource:
    """The calls of a `WeightSource`, as every rank runs them on the model's thread. The first rank's result counts."""

    def __init__(self, policy: Policy, dtype: torch.dtype) -> None:
        self._policy = policy
        self._module = policy.network.module
        self._dtype = dtype

    def write(self, folder: Path) -> None:
        write_model(self._policy, folder, self._dtype)

    def write_copy(self, folder: Path) -> None:
        """What `Policy.weights` would give, for a local engine."""
        shards.write(self._policy.masters, folder, COPY_STEM, self._dtype)

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return self._policy.logprobs(token_ids)

    def manifest(self) -> list[layout.TensorSpec]:
        dtype = str(self._dtype).removeprefix("torch.")
        return [entry._replace(dtype=dtype) for entry in layout.manifest(self._module, self._policy.masters.items())]

    def stream_weights(self, consumer: Callable[[Iterator[tuple[str, Tensor]]], T]) -> Outcome[T]:
        failures = []

        def gather() -> Iterator[tuple[str, Tensor]]:
            """Its own error is the learner's, and must not pass for the consumer's."""
            try:
                yield from shards.gathered(self._policy.masters.items(), self._dtype)
            except Exception as error:
                failures.append(error)

        whole = gather()
        outcome = self.call(partial(consumer, layout.published(self._module, whole)))
        deque(whole, maxlen=0)  # The other ranks gather all of them, however many were taken.
        if failures:
            raise failures[0]
        return outcome

    def call(self, function: Callable[[], T]) -> Outcome[T]:
        """The function's error is handed back, and not raised, since it has done the learner no harm."""
        try:
            return function() if dist.get_rank() == 0 else None, None
        except Exception as error:
            return None, error

    def free_memory(self) -> None:
        torch.cuda.empty_cache()


def write_model(policy: Policy, folder: Path, dtype: torch.dtype) -> None:
    """Write the model in the Hugging Face layout, or its adapter. Every rank must call this."""
    module = policy.network.module
    first = dist.get_rank() == 0
    if policy.adapter is not None:
        weights = {name: whole.cpu() for name, whole in shards.gathered(policy.masters.items(), dtype)}
        shards.together(lora.save_adapter if first else None, policy.adapter, folder, weights)
        return
    module.reshard()
    weights = {name: each for name, each in module.state_dict().items() if name not in module.all_tied_weights_keys}
    shards.write(weights, folder, "model", dtype, partial(layout.published, module))
    shards.together(save_configs if first else None, module, folder, dtype)
