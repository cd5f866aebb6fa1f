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
        self._gaps: list[Tensor] = []
        self._versions: list[Tensor] = []

    @torch.no_grad()
    def add(self, tokens: Tokens, loss: Loss) -> None:
        previous = tokens.current if self._settings.force_on_policy_ratio else tokens.previous
        gap = previous - tokens.sampled
        middle = torch.logaddexp(previous, tokens.sampled) - math.log(2)
        whole = self._settings.sequence_level_importance_ratios
        values = {
            "token_mult_prob_error": gap.abs().exp(),
            "seq_mult_prob_error": tokens.sample_mean(gap.abs().exp()),
            "gen_kl_error": _k3(gap),
            "policy_kl_error": _k3(-gap),
            "js_divergence_error": (_k3(previous - middle) + _k3(tokens.sampled - middle)) / 2,
            "sampling_importance_ratio": tokens.sample_mean(loss.weights) if whole else loss.weights,
            "approx_entropy": -(tokens.current - tokens.sampled).exp() * tokens.current,
            "probs_ratio": loss.ratio,
        }
        if not self._settings.disable_ppo_ratio:
            values["probs_ratio_clamped"] = loss.clipped_ratio
            values["clip_fraction"] = loss.ratio != loss.clipped_ratio
        if loss.out_of_bounds is not None:
            values["is_oob_ratio"] = loss.out_of_bounds
        for name, value in values.items():
            self._values[name].append(value.double())
        if tokens.versions is not None:
            self._gaps.append((tokens.previous - tokens.sampled).double())
            self._versions.append(tokens.versions)

    def to_host(self) -> None:
        """Values stay on the device until now, so that no pass waits for it."""
        for parts in filter(None, [*self._values.values(), self._gaps]):
            parts[:] = [torch.cat(parts).cpu()]

    def merge(self, other: "MetricAccumulator") -> None:
        for name, parts in other._values.items():
            self._values[name] += parts
        self._gaps += other._gaps
        self._versions += other._versions

    def mismatch(self, version: int) -> Metrics:
        """Over the tokens that were sampled with the weights that the step began with, so free of staleness."""
        if not self._gaps:
            return {}
        gaps = torch.cat(self._gaps)[torch.cat(self._versions) == version]
        if not len(gaps):
            return {}
        return {"on_policy_mult_prob_error": float(gaps.abs().exp().mean()), "num_on_policy_tokens": len(gaps)}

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
