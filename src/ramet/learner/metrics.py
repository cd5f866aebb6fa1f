"""Adds up the metrics of micro-batches, so that they do not depend on how a batch was cut."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ramet.learner.loss import KL_ESTIMATORS, Loss, Tokens
from ramet.learner.settings import LossSettings
from ramet.records import Metrics

_k3 = KL_ESTIMATORS["k3"]


@dataclass(slots=True)
class _Summary:
    total: float = 0.0
    count: int = 0
    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, values: Tensor) -> "_Summary":
        total, low, high = torch.stack([values.sum(), values.min(), values.max()]).tolist()
        return cls(total, len(values), low, high)

    def merge(self, other: "_Summary") -> None:
        self.total += other.total
        self.count += other.count
        # NumPy's keep a NaN.
        self.low = float(np.minimum(self.low, other.low))
        self.high = float(np.maximum(self.high, other.high))


class MetricAccumulator:
    """Means and extremes over the tokens that went through the model."""

    def __init__(self, settings: LossSettings) -> None:
        self._settings = settings
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._log_ratios: list[Tensor] = []
        self._versions: list[Tensor] = []
        self._summaries: defaultdict[str, _Summary] = defaultdict(_Summary)
        self._errors_by_version: defaultdict[int, _Summary] = defaultdict(_Summary)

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
        """Values stay on the device until now, so that no pass waits for it. Only their summaries are kept."""
        for name, parts in self._values.items():
            self._summaries[name].merge(_Summary.of(torch.cat(parts)))
        if self._log_ratios:
            errors, versions = torch.cat(self._log_ratios).cpu().abs().exp(), torch.cat(self._versions)
            for version in versions.unique().tolist():
                self._errors_by_version[version].merge(_Summary.of(errors[versions == version]))
        for pending in (self._values, self._log_ratios, self._versions):
            pending.clear()

    def merge(self, other: "MetricAccumulator") -> None:
        other.to_host()
        for name, summary in other._summaries.items():
            self._summaries[name].merge(summary)
        for version, summary in other._errors_by_version.items():
            self._errors_by_version[version].merge(summary)

    def mismatch(self, version: int) -> Metrics:
        """The sampler-learner mismatch over the on-policy tokens, which the step's starting weights have sampled."""
        self.to_host()
        errors = self._errors_by_version.get(version)
        if errors is None:
            return {}
        return {"on_policy_mult_prob_error": errors.total / errors.count, "num_on_policy_tokens": errors.count}

    def metrics(self) -> Metrics:
        self.to_host()
        metrics: Metrics = {}
        for name, summary in self._summaries.items():
            mean, low, high = summary.total / summary.count, summary.low, summary.high
            if name == "seq_mult_prob_error":
                metrics |= {f"mean_{name}": mean, f"min_{name}": low, f"max_{name}": high}
            elif name.startswith("probs_ratio"):
                metrics |= {name: mean, f"{name}_min": low, f"{name}_max": high}
            else:
                metrics[name] = mean
        return metrics
