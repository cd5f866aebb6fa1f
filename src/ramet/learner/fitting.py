"""Fits a learner into a GPU's memory before any weight is loaded."""

from typing import Any

import torch

from ramet.errors import ConfigError
from ramet.learner.job import LearnerJob
from ramet.learner.memory import Activations, State, state_of
from ramet.model.devices import GIB
from ramet.model.footprint import Footprint
from ramet.model.loading import precision_of
from ramet.model.settings import ModelSettings


def footprint_on_gpu(module: Any, settings: ModelSettings, *, fused: bool = True) -> Footprint:
    dtype = getattr(torch, precision_of(settings, torch.device("cuda")))
    return Footprint.of(module, dtype, settings.lora, fused=fused)


def fit(job: LearnerJob, module: Any, memory: int) -> tuple[State, Activations]:
    """Plan for `memory` bytes on each GPU. Raises `ConfigError` if a rollout of `job.rollout_tokens` does not fit."""
    model = footprint_on_gpu(module, job.model, fused=job.learner.dtensor_v2_cfg.keeps_layers_whole)
    state = state_of(model, job.learner, has_reference=job.needs_reference)
    activations = Activations(model, job.learner, memory - state.total, job.sampling.truncates)
    rollout = activations.needed(job.rollout_tokens, activations.leanest)
    if rollout > activations.memory:
        raise ConfigError(
            f"{job.model.model_name} cannot be trained in the {max(0, memory) / GIB:.1f} GiB that a GPU has for the "
            f"learner: weights, gradients and optimiser take {state.total / GIB:.1f} GiB, and a rollout of "
            f"{job.rollout_tokens:,} tokens takes {rollout / GIB:.1f}"
        )
    return state, activations
