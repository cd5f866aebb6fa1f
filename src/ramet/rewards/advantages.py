"""Advantage estimators. A group is given as its scored rollouts alone, so failed ones cannot move a baseline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ramet.errors import ConfigError
from ramet.records import Sample, Score, Shaped
from ramet.rewards.settings import AdvantageSettings, EstimatorSettings

Floats: TypeAlias = NDArray[np.float64]

_ROUNDING = 1e-12


def varies(values: ArrayLike) -> bool:
    """Whether the values differ by more than rounding."""
    array = np.asarray(values, dtype=np.float64)
    return array.size > 1 and bool(np.ptp(array) > _ROUNDING * max(1.0, np.abs(array).max()))


def baselines(rewards: Floats, *, leave_one_out: bool) -> Floats:
    if leave_one_out and len(rewards) > 1:
        return (rewards.sum() - rewards) / (len(rewards) - 1)  # type: ignore[no-any-return]
    return np.full_like(rewards, rewards.mean())


def deviations(rewards: Floats, *, leave_one_out: bool) -> Floats:
    def deviation(values: Floats) -> float:
        return float(values.std(ddof=1)) if varies(values) else 0.0

    if leave_one_out:
        return np.array([deviation(np.delete(rewards, index)) for index in range(len(rewards))])
    return np.full_like(rewards, deviation(rewards))


def rollout_advantages(settings: EstimatorSettings, groups: Sequence[Sequence[Score | Shaped]]) -> list[Floats]:
    """One value for each rollout. Those of `reinforce_plus_plus` are not yet normalised; `finish` does that."""
    if settings.name == "gdpo":
        return _gdpo(settings, groups)
    rewards = [np.array([score.reward for score in group], dtype=np.float64) for group in groups]
    if settings.name == "grpo":
        return [_relative(settings, group) for group in rewards]
    return [_centred(group) if settings.minus_baseline else group for group in rewards]


def finish(settings: AdvantageSettings, samples: Sequence[Sample], kl_penalty: float = 0.0) -> list[Sample]:
    """The steps that follow masking: `reinforce_plus_plus` over the batch's tokens, the turns' own values, clipping."""
    values = [np.asarray(sample.advantage, dtype=np.float64) for sample in samples]
    if settings.adv_estimator.name == "reinforce_plus_plus" and samples:
        values = [
            value if sample.reference_kl is None else value - kl_penalty * np.array(sample.reference_kl)
            for value, sample in zip(values, samples, strict=True)
        ]
        tokens = np.concatenate([np.broadcast_to(v, s.num_sampled) for v, s in zip(values, samples, strict=True)])
        scale = 1 / np.sqrt(max(tokens.var(), 1e-8)) if varies(tokens) else 0.0
        mean = tokens.mean()
        values = [_snapped((value - mean) * scale) for value in values]
    values = [_overridden(value, sample) for value, sample in zip(values, samples, strict=True)]
    low = -np.inf if settings.advantage_clip_low is None else settings.advantage_clip_low
    high = np.inf if settings.advantage_clip_high is None else settings.advantage_clip_high
    return [
        replace(sample, advantage=tuple(value.tolist()) if value.ndim else float(value))
        for sample, value in zip(samples, (np.clip(value, low, high) for value in values), strict=True)
    ]


def _overridden(advantage: Floats, sample: Sample) -> Floats:
    if not sample.turn_advantages:
        return advantage
    own = np.repeat(np.array(sample.turn_advantages, dtype=np.float64), [len(turn.token_ids) for turn in sample.turns])
    return np.where(np.isnan(own), advantage, own)


def _snapped(normalised: Floats) -> Floats:
    """Make exactly 0 what is 0 but for rounding, so that it is seen to carry no signal."""
    return np.where(np.abs(normalised) < _ROUNDING, 0.0, normalised)


def _centred(rewards: Floats, *, leave_one_out: bool = False) -> Floats:
    return rewards - baselines(rewards, leave_one_out=leave_one_out) if varies(rewards) else np.zeros_like(rewards)


def _relative(settings: EstimatorSettings, rewards: Floats) -> Floats:
    advantages = _centred(rewards, leave_one_out=settings.use_leave_one_out_baseline)
    if not settings.normalize_rewards:
        return advantages
    spread = deviations(rewards, leave_one_out=settings.use_leave_one_out_std)
    return np.where(spread > 0, advantages / (spread + 1e-6), advantages)


def _gdpo(settings: EstimatorSettings, groups: Sequence[Sequence[Score | Shaped]]) -> list[Floats]:
    if not groups:
        return []
    weights = _component_weights(settings, sorted({name for g in groups for score in g for name in score.components}))

    def weighted(group: Sequence[Score | Shaped], name: str) -> Floats:
        return weights[name] * _relative(settings, _component(group, name))

    for group in groups:
        if not any(score.components for score in group) and varies([score.reward or 0.0 for score in group]):
            raise ConfigError("grpo.adv_estimator.name: gdpo needs named reward components from every environment")
    sums = [np.sum([weighted(group, name) for name in weights], axis=0) for group in groups]
    batch = np.concatenate(sums)
    scale = 1 / batch.std(ddof=1) if varies(batch) else 0.0
    return [_snapped((group - batch.mean()) * scale) for group in sums]


def _component(group: Sequence[Score | Shaped], name: str) -> Floats:
    """A bare reward, such as that of `on_error`, is shared equally among the components of its siblings."""
    names = {each for score in group for each in score.components}
    share = 1 / len(names) if name in names else 0.0
    return np.array(
        [score.components.get(name, 0.0) if score.components else (score.reward or 0.0) * share for score in group]
    )


def _component_weights(settings: EstimatorSettings, names: list[str]) -> dict[str, float]:
    weights, key = settings.reward_weights, "grpo.adv_estimator"
    if isinstance(weights, dict):
        if unknown := [name for name in names if name not in weights]:
            raise ConfigError(f"{key}.reward_weights: there is no weight for the components {unknown}")
        names = sorted(weights)
        weights = [weights[name] for name in names]
    if len(names) < 2:
        raise ConfigError(f"{key}.name: gdpo needs at least two named reward components, and the rewards have {names}")
    if weights is not None and len(weights) != len(names):
        raise ConfigError(f"{key}.reward_weights: there are {len(weights)} weights for the components {names}")
    return dict(zip(names, weights or [1.0] * len(names), strict=True))
