"""The advantage estimators. Each entry of `ESTIMATORS` holds an estimator's settings and its code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, NonNegativeFloat

from ramet.errors import ConfigError
from ramet.records import Sample
from ramet.rewards.group import ROUNDING, Group, varies
from ramet.rewards.hooks import rollout_values
from ramet.runtime.hooks import Hook
from ramet.settings import Conflicts, Keywords, Settings, code_reference

Floats: TypeAlias = NDArray[np.float64]
Advantages: TypeAlias = Floats | Sequence[float | Floats]
"""For each rollout of a group, one number or one for each sampled token."""


@dataclass(frozen=True, slots=True)
class Estimator:
    settings: type[Settings]
    """The keys of `grpo.adv_estimator` that it reads."""
    estimate: Callable[[Any, Sequence[Group]], Sequence[Advantages]]
    """From those settings and a step's shaped groups to an advantage for each rollout."""
    explain: Callable[[Any, Floats], dict[str, Floats]] = lambda settings, rewards: {}
    """The terms of one group's advantages, for the viewer."""
    normalize_batch: Callable[[Sequence[Sample], float], list[Floats]] | None = None
    """A second pass, which is given the samples that are left after masking, and the KL penalty."""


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


def _centered(rewards: Floats, *, leave_one_out: bool = False) -> Floats:
    return rewards - baselines(rewards, leave_one_out=leave_one_out) if varies(rewards) else np.zeros_like(rewards)


def _snapped(normalized: Floats) -> Floats:
    """Turn rounding noise into exactly 0, so that it is seen to carry no signal."""
    return np.where(np.abs(normalized) < ROUNDING, 0.0, normalized)


class GroupRelativeSettings(Settings):
    normalize_rewards: bool = True
    """Divide by the group's standard deviation."""
    std_epsilon: NonNegativeFloat = 1e-6
    """What is added to that standard deviation. TRL adds 1e-4."""
    use_leave_one_out_baseline: bool = True
    """Compare each rollout with the mean of the others, not of the whole group."""
    use_leave_one_out_std: bool = False
    """Leave the rollout out of the standard deviation too, as NeMo RL does. An outlier among near-equal rewards then
    gets a huge advantage."""


def _grpo(settings: GroupRelativeSettings, groups: Sequence[Group]) -> list[Floats]:
    return [_relative(settings, np.array(group.rewards, dtype=np.float64)) for group in groups]


def _relative(settings: GroupRelativeSettings, rewards: Floats) -> Floats:
    advantages = _centered(rewards, leave_one_out=settings.use_leave_one_out_baseline)
    if not settings.normalize_rewards:
        return advantages
    spread = deviations(rewards, leave_one_out=settings.use_leave_one_out_std)
    return advantages / np.where(spread > 0, spread + settings.std_epsilon, 1.0)


def _explain_grpo(settings: GroupRelativeSettings, rewards: Floats) -> dict[str, Floats]:
    baseline = baselines(rewards, leave_one_out=settings.use_leave_one_out_baseline)
    terms = {"baseline": baseline, "estimate": _relative(settings, rewards)}
    if settings.normalize_rewards:
        terms["deviation"] = deviations(rewards, leave_one_out=settings.use_leave_one_out_std)
    return terms


class GdpoSettings(GroupRelativeSettings):
    reward_weights: list[float] | dict[str, float] | None = None
    """The weights of `gdpo`'s components: by name, or as a list in the order of the sorted names. Null is all 1."""


def _gdpo(settings: GdpoSettings, groups: Sequence[Group]) -> list[Floats]:
    if any(varies(group.rewards) and not _component_names(group) for group in groups):
        raise ConfigError("grpo.adv_estimator.name: gdpo needs named reward components from every environment")
    names = sorted(set().union(*map(_component_names, groups)))
    if not names:  # As when `on_error` has given every reward of a step.
        return [np.zeros(len(group.rewards)) for group in groups]
    weights = _component_weights(settings, names)
    sums = []
    for group in groups:
        terms = [weight * _relative(settings, _component(group, name)) for name, weight in weights.items()]
        sums.append(np.sum(terms, axis=0))
    batch = np.concatenate(sums)
    scale = 1 / batch.std(ddof=1) if varies(batch) else 0.0
    return [_snapped((group - batch.mean()) * scale) for group in sums]


def _component_names(group: Group) -> set[str]:
    return {name for rollout in group.rollouts for name in rollout.shaped.components}


def _component(group: Group, name: str) -> Floats:
    """A bare reward, such as that of `on_error`, is shared equally among the components of its siblings."""
    names = _component_names(group)
    share = 1 / len(names) if name in names else 0.0
    scores = [rollout.shaped for rollout in group.rollouts]
    return np.array([each.components.get(name, 0.0) if each.components else each.reward * share for each in scores])


def _component_weights(settings: GdpoSettings, names: list[str]) -> dict[str, float]:
    key = "grpo.adv_estimator"
    weights = settings.reward_weights
    if isinstance(weights, dict):
        unknown = [name for name in names if name not in weights]
        if unknown:
            raise ConfigError(f"{key}.reward_weights: there is no weight for the components {unknown}")
        names = sorted(weights)
        weights = [weights[name] for name in names]
    found = f"this step's rewards have {names}. If other steps have others, give reward_weights by name"
    if len(names) < 2:
        raise ConfigError(f"{key}.name: gdpo needs at least two named reward components, and {found}")
    if weights is not None and len(weights) != len(names):
        raise ConfigError(f"{key}.reward_weights: there are {len(weights)} weights, and {found}")
    return dict(zip(names, weights or [1.0] * len(names), strict=True))


class ReinforceSettings(Settings):
    minus_baseline: bool = True
    """Subtract the group's mean before `reinforce_plus_plus` normalises over the batch."""


def _reinforce(settings: ReinforceSettings, groups: Sequence[Group]) -> list[Floats]:
    rewards = [np.array(group.rewards, dtype=np.float64) for group in groups]
    return list(map(_centered, rewards)) if settings.minus_baseline else rewards


def _explain_reinforce(settings: ReinforceSettings, rewards: Floats) -> dict[str, Floats]:
    terms = {"baseline": baselines(rewards, leave_one_out=False), "estimate": _centered(rewards)}
    return terms if settings.minus_baseline else {}


def _normalize_over_tokens(samples: Sequence[Sample], kl_penalty: float) -> list[Floats]:
    values = [np.asarray(each.advantage) - kl_penalty * np.asarray(each.reference_kl or 0.0) for each in samples]
    tokens = np.concatenate([np.broadcast_to(v, s.num_sampled) for v, s in zip(values, samples, strict=True)])
    scale = 1 / np.sqrt(max(tokens.var(), 1e-8)) if varies(tokens) else 0.0
    mean = tokens.mean()
    return [_snapped((value - mean) * scale) for value in values]


ESTIMATORS = {
    "grpo": Estimator(GroupRelativeSettings, _grpo, _explain_grpo),
    "gdpo": Estimator(GdpoSettings, _gdpo),
    "reinforce_plus_plus": Estimator(ReinforceSettings, _reinforce, _explain_reinforce, _normalize_over_tokens),
}


def _name(value: object) -> str:
    if isinstance(value, str) and ":" not in value:
        if value not in ESTIMATORS:
            raise ValueError(f"should be {', '.join(map(repr, ESTIMATORS))} or 'file.py:name', not {value!r}")
        return str(value)
    return code_reference(value)


class _Choice(Settings):
    name: Annotated[str, BeforeValidator(_name)] = "grpo"
    """The advantage estimator: `grpo`, `gdpo`, `reinforce_plus_plus`, or [your own](hooks.md) as `file.py:name`.
    `gdpo` normalises each reward component on its own, and needs at least two."""
    args: Keywords = Field(default_factory=dict)
    """Keyword arguments for your own estimator."""

    @cached_property
    def estimator(self) -> Estimator:
        """Loads the user's code, if `name` is a reference."""
        if self.name in ESTIMATORS:
            return ESTIMATORS[self.name]
        hook = Hook.taking("group", "grpo.adv_estimator.name", self.name, self.args)
        return Estimator(_Choice, lambda settings, groups: [_custom(hook, group) for group in groups])


def _custom(hook: Hook, group: Group) -> Advantages:
    values = rollout_values(hook, group, per_token=True)
    return [np.array(value, dtype=np.float64) if isinstance(value, list) else float(value) for value in values]


class EstimatorSettings(ReinforceSettings, GdpoSettings, _Choice):
    @property
    def min_group_size(self) -> int:
        """The fewest scored rollouts that a group needs to be of use."""
        return 2 if self.minus_baseline and self.name in ESTIMATORS else 1

    def conflicts(self) -> Conflicts:
        for key in type(self).model_fields:
            readers = [name for name, estimator in ESTIMATORS.items() if key in estimator.settings.model_fields]
            if readers and self.name not in readers:
                yield from self.without_effect(f"unless name is {' or '.join(readers)}", key)
        if self.name in ESTIMATORS:
            yield from self.without_effect("on a built-in estimator", "args")
        if not self.normalize_rewards:
            yield from self.without_effect("without normalize_rewards", "use_leave_one_out_std", "std_epsilon")
