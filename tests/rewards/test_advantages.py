import math
from collections import defaultdict
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from ramet import ConfigError, Score
from ramet.rewards.advantages import AdvantageSettings, finish, rollout_advantages
from ramet.rewards.estimators import EstimatorSettings, baselines, deviations
from support.samples import sample
from support.shaping import group_of
from support.vectors import cases

TOLERANCE = {"rel": 1e-4, "abs": 1e-4}


def groups_of(given):
    groups = defaultdict(list)
    for index, group_id in enumerate(given["group_ids"]):
        groups[group_id].append(index)
    return list(groups.values())


def in_case_order(groups, values):
    return np.concatenate(values)[np.argsort(np.concatenate(groups))].tolist()


def advantages_of(given, **changes):
    def score(index):
        components = {name: values[index] for name, values in given.get("components", {}).items()}
        return Score(sum(components.values()) if components else given["rewards"][index], components)

    clips = {name: value for name, value in given.items() if name.startswith("advantage_clip")}
    settings = AdvantageSettings(adv_estimator=EstimatorSettings(**given["config"], **changes), **clips)
    groups = groups_of(given)
    values = rollout_advantages(settings.adv_estimator, [group_of(map(score, group)) for group in groups])
    counts = given.get("token_counts") or [1] * len(given["group_ids"])
    samples = [sample([1], [2] * n, value) for n, value in zip(counts, in_case_order(groups, values), strict=True)]
    return [each.advantage for each in finish(settings, samples)]


@pytest.mark.vectors
@cases("advantages.json")
def test_advantages(given, expected):
    if "error" in expected:
        with pytest.raises(ConfigError, match="adv_estimator"):
            advantages_of(given)
        return
    leave_one_out = given["config"].get("use_leave_one_out_baseline", False)
    found = {"advantages": advantages_of(given, use_leave_one_out_std=leave_one_out)}
    groups = groups_of(given)
    for name, function in (("baseline", baselines), ("std", deviations)):
        if name in expected:
            values = [function(np.array(given["rewards"])[group], leave_one_out=leave_one_out) for group in groups]
            found[name] = in_case_order(groups, values)
    assert found == {name: pytest.approx(values, **TOLERANCE) for name, values in expected.items()}


@pytest.mark.vectors
@cases("advantages.json", quirks=True)
def test_by_default_the_whole_group_gives_the_deviation(given, expected):
    rewards = np.array(given["rewards"])
    spread = {index: rewards[group].std(ddof=1) for group in groups_of(given) for index in group}
    better = [(rewards[index] - expected["baseline"][index]) / spread[index] for index in range(len(rewards))]
    assert advantages_of(given) == pytest.approx(better, **TOLERANCE)
    assert better != pytest.approx(expected["advantages"], **TOLERANCE)


@pytest.mark.parametrize("name", ["grpo", "gdpo", "reinforce_plus_plus"])
@pytest.mark.parametrize("rewards", [[0.7] * 3, [0.1 + 0.2, 0.3, 0.3], [1e9 / 3] * 7])
def test_equal_rewards_give_exactly_zero(name, rewards):
    """Failure mode 8."""
    given = {"config": {"name": name}, "group_ids": [0] * len(rewards), "components": {"a": rewards, "b": rewards}}
    assert advantages_of(given) == [0.0] * len(rewards)


@pytest.mark.parametrize("seed", range(30))
def test_default_advantages_are_centred_and_bounded(seed):
    random = Random(seed)
    size, base = random.randint(2, 16), random.choice([0, 0.9, -1000])
    rewards = [base + random.choice([0, 0, 2**-10, 1]) for _ in range(size)]
    (values,) = rollout_advantages(EstimatorSettings(), [group_of(map(Score, rewards))])
    assert values.sum() == pytest.approx(0, abs=1e-6)
    assert np.abs(values).max() <= math.sqrt(size)


def test_kl_in_the_reward_gives_each_token_its_own_advantage():
    settings = AdvantageSettings(adv_estimator=EstimatorSettings(name="reinforce_plus_plus"))
    samples = [
        replace(sample([1], [2, 3], 1.0), reference_kl=(0.0, 4.0)),
        replace(sample([1], [2, 3], -1.0), reference_kl=(0.0, -4.0)),
    ]
    assert [tuple(each.advantage) for each in finish(settings, samples, kl_penalty=0.5)] == [(1, -1), (-1, 1)]


@pytest.mark.parametrize("weights", [None, [1, 2], {"a": 1, "b": 2}])
def test_gdpo_finds_no_signal_in_a_step_of_equal_rewards_without_components(weights):
    settings = EstimatorSettings(name="gdpo", reward_weights=weights)
    groups = [group_of([Score(reward), Score(reward)]) for reward in (0, -1)]
    assert [values.tolist() for values in rollout_advantages(settings, groups)] == [[0, 0], [0, 0]]
