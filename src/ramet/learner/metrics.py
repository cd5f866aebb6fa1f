"""Adds up the metrics of micro-batches, so that they do not depend on how a batch was cut."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from ramet.learner.loss import KL_ESTIMATORS, Loss, Tokens
from ramet.learner.settings import LossSettings
from ramet.records import Metrics

_k3 = KL_ESTIMATORS["k3"]


class MetricAccumulator:
    """Means and extremes over the tokens that went through the model."""

    def __init__(self, settings: LossSettings) -> None:
        self._settings = settings
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._log_ratios: list[Tensor] = []
        self._versions: list[Tensor] = []

    @torch.no_grad()
    def add(self, tokens: Tokens, loss: Loss) -> None:
        if tokens.supervised:
            self._values["sft_loss"].append(-tokens.current.double())
            return
        previous = tokens.current if self._settings.force_on_policy_ratio else tokens.previous
        log_ratio = previous - tokens.sampled
        middle = torch.logaddexp(previous, tokens.sampled) - math.log(2)
        per_sequence = self._settings.sequence_level_importance_ratios
        values = {
            "token_mult_prob_error": log_ratio.abs().exp(),
            "seq_mult_prob_error": tokens.sample_mean(log_ratio.abs().exp()),
            "gen_kl_error": _k3(log_ratio),
            "policy_kl_error": _k3(-log_ratio),
            "js_divergence_error": (_k3(previous - middle) + _k3(tokens.sampled - middle)) / 2,
            "sampling_importance_ratio": tokens.sample_mean(loss.weights) if per_sequence else loss.weights,
            "approx_entropy": -(tokens.current - tokens.sampled).exp() * tokens.current,
            "probs_ratio": loss.ratio,
        }
        if tokens.entropy is not None:
            values["entropy"] = tokens.entropy
        if not self._settings.disable_ppo_ratio and not self._settings.custom:
            values["probs_ratio_clamped"] = loss.clipped_ratio
            values["clip_fraction"] = loss.ratio != loss.clipped_ratio
        if loss.out_of_bounds is not None:
            values["is_oob_ratio"] = loss.out_of_bounds
        for name, value in values.items():
            self._values[name].append(value.double())
        self._log_ratios.append((tokens.previous - tokens.sampled).double())
        self._versions.append(tokens.versions)

    def to_host(self) -> None:
        """Values stay on the device until now, so that no pass waits for it."""
        for parts in filter(None, [*self._values.values(), self._log_ratios]):
            parts[:] = [torch.cat(parts).cpu()]

    def merge(self, other: "MetricAccumulator") -> None:
        for name, parts in other._values.items():
            self._values[name] += parts
        self._log_ratios += other._log_ratios
        self._versions += other._versions

    def mismatch(self, version: int) -> Metrics:
        """The sampler-learner mismatch over the on-policy tokens, which the step's starting weights have sampled."""
        if not self._log_ratios:
            return {}
        log_ratios = torch.cat(self._log_ratios)[torch.cat(self._versions) == version]
        if not len(log_ratios):
            return {}
        return {
            "on_policy_mult_prob_error": float(log_ratios.abs().exp().mean()),
            "num_on_policy_tokens": len(log_ratios),
        }

    def metrics(self) -> Metrics:
        metrics: Metrics = {}
        for name, parts in self._values.items():
            values = torch.cat(parts)
            mean, low, high = torch.stack([values.mean(), values.min(), values.max()]).tolist()
            if name == "seq_mult_prob_error":
                metrics |= {f"mean_{name}": mean, f"min_{name}": low, f"max_{name}": high}
            elif name.startswith("probs_ratio"):
                metrics |= {name: mean, f"{name}_min": low, f"{name}_max": high}
            else:
                metrics[name] = mean
        return metrics
