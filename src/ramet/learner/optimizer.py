"""AdamW on the policy's float32 weights, with a schedule, clipping, and state that is saved without pickle."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ramet.errors import ConfigError
from ramet.learner.settings import LearnerSettings
from ramet.model.multimodal import name_in_whole
from ramet.model.policy import Policy
from ramet.model.stored import Stored

STEM = "optimizer"


class Optimizer:
    """A rank of a sharded learner overrides what it owns of the weights, and the norm."""

    def __init__(self, policy: Policy, settings: LearnerSettings, total_steps: int) -> None:
        self._policy = policy
        self._settings = settings
        self._total_steps = total_steps
        self._weights = self._own_weights()
        self._adamw = torch.optim.AdamW(self._weights.values(), **settings.optimizer.model_dump(), fused=True)

    def apply(self, step: int) -> float:
        """Apply the accumulated gradient unless it is not finite, drop it, and return its norm before clipping."""
        norm = self._norm()
        if norm.isfinite():
            limit = self._settings.max_grad_norm
            if limit is not None and norm > limit:
                torch.nn.utils.clip_grads_with_norm_(self._weights.values(), limit, norm)
            self._adamw.param_groups[0]["lr"] = learning_rate(self._settings, step, self._total_steps)
            self._adamw.step()
            self._policy.refresh()
        self._adamw.zero_grad()
        return float(norm)

    def discard_gradient(self) -> None:
        self._adamw.zero_grad()
        self._policy.network.module.zero_grad()

    def save(self, folder: Path) -> None:
        save_file({f"{name}/{part}": tensor for name, part, tensor in self._state()}, folder / f"{STEM}.safetensors")

    def load(self, folder: Path) -> None:
        """Take the moments from a checkpoint of any number of ranks. The hyperparameters stay those of the config."""
        if not has_state(folder):
            return
        stored = Stored(folder, STEM)
        for key in stored:
            name, _, part = key.rpartition("/")
            if name not in self._weights:
                name = name_in_whole(self._policy.network.module, name)
            if name not in self._weights:
                raise ConfigError(f"{folder} holds optimiser state for {name}, which is not a weight that is trained")
            weight = self._weights[name]
            own = stored[key] if part == "step" else self._own_part(name, stored[key])
            self._adamw.state[weight][part] = own.to(weight.device, copy=True).contiguous()

    def _state(self) -> Iterator[tuple[str, str, Tensor]]:
        for name, weight in self._weights.items():
            for part, tensor in sorted(self._adamw.state.get(weight, {}).items()):
                yield name, part, tensor

    def _own_weights(self) -> dict[str, Tensor]:
        return self._policy.masters

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def _norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([each.grad for each in self._weights.values() if each.grad is not None])


def learning_rate(settings: LearnerSettings, step: int, total_steps: int) -> float:
    """The rate of a step, counted from 1. The decay would reach its floor one step after the last."""
    schedule = settings.scheduler
    peak = settings.optimizer.lr
    if step <= schedule.warmup_steps:
        return peak * step / schedule.warmup_steps
    progress = min(1.0, (step - 1 - schedule.warmup_steps) / max(1, total_steps - schedule.warmup_steps))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak * (schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * left[schedule.name])


def has_state(folder: Path) -> bool:
    return any(folder.glob(f"{STEM}*.safetensors*"))
