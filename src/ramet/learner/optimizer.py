"""AdamW on the policy's float32 weights, with a schedule, clipping, and state that is saved without pickle."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ramet.errors import ConfigError
from ramet.learner.settings import LearnerSettings
from ramet.model.policy import Policy


class Optimizer:
    def __init__(self, policy: Policy, settings: LearnerSettings, total_steps: int) -> None:
        self._policy = policy
        self._settings = settings
        self._total_steps = total_steps
        adamw = settings.optimizer
        self._adamw = torch.optim.AdamW(
            policy.masters.values(),
            lr=adamw.lr,
            betas=(adamw.betas[0], adamw.betas[1]),
            eps=adamw.eps,
            weight_decay=adamw.weight_decay,
            fused=True,
        )

    def learning_rate(self, step: int) -> float:
        """The rate of a step, counted from 1. The decay would reach its floor one step after the last."""
        schedule, peak = self._settings.scheduler, self._settings.optimizer.lr
        if step <= schedule.warmup_steps:
            return peak * step / schedule.warmup_steps
        progress = min(1.0, (step - 1 - schedule.warmup_steps) / max(1, self._total_steps - schedule.warmup_steps))
        left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return peak * (schedule.min_lr_ratio + (1 - schedule.min_lr_ratio) * left[schedule.name])

    def apply(self, step: int) -> float:
        """Apply the accumulated gradient unless it is not finite, drop it, and return its norm before clipping."""
        weights = [weight for weight in self._policy.masters.values() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if norm.isfinite():
            if (limit := self._settings.max_grad_norm) is not None and norm > limit:
                torch.nn.utils.clip_grads_with_norm_(weights, limit, norm)
            self._adamw.param_groups[0]["lr"] = self.learning_rate(step)
            self._adamw.step()
            self._policy.refresh()
        self._adamw.zero_grad()
        return float(norm)

    def discard_gradient(self) -> None:
        self._adamw.zero_grad()
        self._policy.network.module.zero_grad()

    def save(self, path: Path) -> None:
        tensors = {
            f"{name}/{part}": tensor
            for name, weight in self._policy.masters.items()
            for part, tensor in self._adamw.state.get(weight, {}).items()
        }
        save_file(tensors, path)

    def load(self, path: Path) -> None:
        """Take the moments from the file. The hyperparameters stay those of the config."""
        try:
            tensors: dict[str, Tensor] = load_file(path)
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from error
        for key, tensor in tensors.items():
            name, _, part = key.rpartition("/")
            weight = self._policy.masters[name]
            self._adamw.state[weight][part] = tensor.to(weight.device, copy=True)
