"""From shaped groups to the advantages that are trained on, with whichever estimator the config names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ramet.records import Sample
from ramet.rewards.estimators import Advantages, EstimatorSettings, Floats
from ramet.rewards.group import Group
from ramet.settings import Conflicts, Settings


class AdvantageSettings(Settings):
    advantage_clip_low: float | None = None
    """Advantages below this are raised to it."""
    advantage_clip_high: float | None = None
    """Advantages above this are lowered to it."""
    adv_estimator: EstimatorSettings = EstimatorSettings()

    def conflicts(self) -> Conflicts:
        yield from super().conflicts()
        if (self.advantage_clip_low or 0) > 0:
            yield "advantage_clip_low", "is above 0, which would reward every rollout"
        if (self.advantage_clip_high or 0) < 0:
            yield "advantage_clip_high", "is below 0, which would punish every rollout"


def rollout_advantages(settings: EstimatorSettings, groups: Sequence[Group]) -> Sequence[Advantages]:
    return settings.estimator.estimate(settings, groups)


def finish(settings: AdvantageSettings, samples: Sequence[Sample], kl_penalty: float = 0.0) -> list[Sample]:
    """The steps that follow masking: the estimator's pass over the batch, the per-turn overrides, and clipping."""
    values = [np.asarray(sample.advantage, dtype=np.float64) for sample in samples]
    normalize = settings.adv_estimator.estimator.normalize_batch
    if normalize and samples:
        values = normalize(samples, kl_penalty)
    low = -np.inf if settings.advantage_clip_low is None else settings.advantage_clip_low
    high = np.inf if settings.advantage_clip_high is None else settings.advantage_clip_high
    finished = []
    for sample, value in zip(samples, values, strict=True):
        clipped = np.clip(_overridden(value, sample), low, high)
        finished.append(replace(sample, advantage=tuple(clipped.tolist()) if clipped.ndim else float(clipped)))
    return finished


def _overridden(advantage: Floats, sample: Sample) -> Floats:
    if not sample.turn_advantages:
        return advantage
    own = np.repeat(np.array(sample.turn_advantages, dtype=np.float64), [len(turn.token_ids) for turn in sample.turns])
    return np.where(np.isnan(own), advantage, own)
