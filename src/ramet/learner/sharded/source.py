"""A rank's part in offering the sharded weights to an engine."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ramet.learner.sharded import shards
from ramet.model import buckets, layout, lora
from ramet.model.buckets import Bucket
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

    def buckets(self) -> list[Bucket]:
        return buckets.cut(self._module, self._dtype)

    def use_bucket(self, bucket: Bucket, consumer: Callable[[Tensor], T], ranks: Sequence[int]) -> Outcome[list[T]]:
        state = self._module.state_dict()
        weights = shards.gathered(((name, state[name]) for name in bucket.weights), self._dtype)
        own: Outcome[T] = None, None
        if dist.get_rank() in ranks:
            packed = buckets.pack(self._module, bucket, weights, self._policy.network.device)
            own = _outcome_of(partial(consumer, packed))
        else:
            deque(weights, maxlen=0)  # A gather needs every rank.
        outcomes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, own)
        errors = [error for _, error in outcomes if error is not None]
        if errors:
            return None, errors[0]
        return [outcomes[rank][0] for rank in ranks], None

    def call(self, function: Callable[[], T]) -> Outcome[T]:
        return _outcome_of(function) if dist.get_rank() == 0 else (None, None)

    def free_memory(self) -> None:
        torch.cuda.empty_cache()


def _outcome_of(function: Callable[[], T]) -> Outcome[T]:
    """The function's error is handed back, and not raised, since it has done the learner no harm."""
    try:
        return function(), None
    except Exception as error:
        return None, error


def write_model(policy: Policy, folder: Path, dtype: torch.dtype) -> None:
    """Write the model in the Hugging Face layout, or its adapter. Every rank must call this."""
    module = policy.network.module
    first = dist.get_rank() == 0
    if policy.adapter is not None:
        weights = {name: whole.cpu() for name, whole in shards.gathered(policy.masters.items(), dtype)}
        shards.together(lora.save_adapter if first else None, policy.adapter, folder, weights)
        return
    module.reshard()
    shards.write(layout.saved_weights(module), folder, "model", dtype, partial(layout.published, module))
    shards.together(save_configs if first else None, module, folder, dtype)
