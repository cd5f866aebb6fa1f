"""What the run and its ranks tell each other."""

import json
import struct
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.settings import ModelSettings
from ramet.records import Sampling

TICKET_VARIABLE = "RAMET_RANK_TICKET"
GREETING = struct.Struct("!32sI")
"""The token and the rank, which are all that is read from a connection before it is trusted."""


@dataclass(frozen=True, slots=True)
class Ticket:
    """How a rank finds the run. `gpu` counts among those that its process sees."""

    host: str
    port: int
    token: str
    rank: int = 0
    gpu: int = 0

    def written(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def read(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))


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
