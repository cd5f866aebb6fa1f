"""All that a learner is built from, in this process or on each rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.settings import ModelSettings
from ramet.records import Sampling


@dataclass(frozen=True, slots=True)
class LearnerJob:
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

    @property
    def needs_reference(self) -> bool:
        """An adapter's reference is the policy without it."""
        return bool(self.loss.reference_policy_kl_penalty) and not self.model.lora

    @property
    def weights(self) -> str:
        return str(self.checkpoint / "model") if self.checkpoint else self.model.model_name
