"""What the rest of Ramet knows about a learner."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.settings import ModelSettings
from ramet.records import Metrics, Sample, Sampling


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


@dataclass(frozen=True, slots=True)
class LearnerJob:
    """All that a learner is built from, in this process or on each rank."""

    model: ModelSettings
    learner: LearnerSettings
    loss: LossSettings
    sampling: Sampling
    companions: Any
    """What is saved beside the weights."""
    total_steps: int
    run_dir: Path
    checkpoint: Path | None = None
    rollout_tokens: int = 1
    """The length that must fit a GPU."""
    reserved_bytes: int = 0
    """What others are going to take of a rank's GPU."""
    merged: Path | None = None
    """Where ranks read the configured model, if that is an adapter."""
    search_path: list[str] = field(default_factory=lambda: [*sys.path])
    """The run's, where ranks look for the module of a custom loss."""

    @property
    def needs_reference(self) -> bool:
        """An adapter's reference is the policy without it."""
        return bool(self.loss.reference_policy_kl_penalty) and not self.model.lora

    @property
    def weights(self) -> str:
        return str(self.checkpoint / "model") if self.checkpoint else self.model.model_name
