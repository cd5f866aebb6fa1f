"""What the rest of Ramet knows about a learner."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ramet.records import Metrics, Sample


@dataclass(frozen=True, slots=True)
class Update:
    """What training on a batch did. `discarded` lists the samples whose every gradient was not finite."""

    metrics: Metrics
    discarded: frozenset[int] = frozenset()


class Learner(Protocol):
    async def measure(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples with their `prev_logprobs`, and with `reference_kl` if the KL penalty goes into the reward."""

    async def train(self, samples: Sequence[Sample], step: int) -> Update:
        """Train on one batch, at the learning rate of `step`, which counts from 1."""

    async def save(self, folder: Path, *, optimizer: bool) -> None:
        """Write `model/`, which `from_pretrained` opens, and beside it the optimiser's state, if asked."""
