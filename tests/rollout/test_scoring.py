"""Whatever an environment returns or raises, a rollout gets a finite reward or the reason why it has none."""

import asyncio
import math
import sys
import threading

import numpy as np
import pytest

from ramet import Environment, Score
from ramet.envs.functions import RewardFunction
from ramet.rollout.metrics import summarize
from support.engines import ScriptedEngine
from support.rollouts import manager_for, run


@pytest.mark.parametrize(
    ("result", "score"),
    [
        (True, Score(1.0)),
        (np.float32(0.5), Score(0.5)),
        ({"right": 1, "tidy": 0.25}, Score(1.25, {"right": 1.0, "tidy": 0.25})),
        (Score(3, {"right": 1}, {"calls": 2}), Score(3.0, {"right": 1.0}, {"calls": 2.0})),
    ],
)
def test_the_forms_of_a_reward(result, score):
    record = run(manager_for(RewardFunction(lambda answer, row: result)))
    assert [completion.score for completion in record.completions] == [score] * 4
    assert all(summarize([record])[f"reward/{name}"] == value for name, value in score.components.items())
    assert all(summarize([record])[f"metric/{name}"] == value for name, value in score.metrics.items())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda: None, "the reward is None"),
        (lambda: math.nan, "the reward is nan"),
        (lambda: -math.inf, "the reward is -inf"),
        (lambda: "1.0", "the reward is '1.0'"),
        (lambda: {"right": 1, "tidy": None}, "the component 'tidy' is None"),
        (lambda: {}["answer"], "KeyError: 'answer'"),
        (lambda: next(iter([])), "StopIteration"),
        (lambda: sys.exit(3), "exit(3)"),
    ],
)
@pytest.mark.parametrize("asynchronous", [False, True], ids=["def", "async def"])
def test_a_fault_leaves_one_rollout_unscored(fault, reason, asynchronous):
    """Failure mode 9."""

    def reward(answer, row):
        return fault() if answer == "reply 2" else 1.0

    async def async_reward(answer, row):
        return reward(answer, row)

    record = run(manager_for(RewardFunction(async_reward if asynchronous else reward)))
    assert [completion.reward for completion in record.completions] == [1, 1, None, 1]
    assert reason in record.completions[2].error
    assert (summarize([record])["reward"], summarize([record])["num_unscored_rollouts"]) == (1, 1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda answers, row: [1, 0], "a group of 4 got 2 rewards"),
        (lambda answers, row: 1.0, "needs a list of 4 rewards"),
        (lambda answers, row: None, "the reward is None"),
        (lambda answers, row: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_group_reward_scores_nobody(function, reason):
    record = run(manager_for(RewardFunction(function, together=True)))
    assert record.rewards == [] and all(reason in completion.error for completion in record.completions)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["def", "async def"])
def test_a_scorer_that_hangs_meets_its_deadline(asynchronous):
    release = threading.Event()

    async def sleeps(answer, row):
        await asyncio.sleep(60)

    try:
        function = sleeps if asynchronous else lambda answer, row: release.wait(60)
        record = run(manager_for(RewardFunction(function), timeout_s=0.1))
    finally:
        release.set()
    assert record.rewards == [] and "within its timeout_s (0.1 s)" in record.first_error


def test_waiting_for_the_model_does_not_count_against_the_deadline():
    class Slow(ScriptedEngine):
        async def generate(self, request):
            await asyncio.sleep(1.0)
            return await super().generate(request)

    assert run(manager_for(RewardFunction(lambda answer, row: 1), Slow(), timeout_s=0.5)).rewards == [1] * 4


def test_a_reward_for_no_model_call_is_refused():
    class Idle(Environment):
        async def run_rollouts(self, episodes):
            return [1.0] * len(episodes)

    assert run(manager_for(Idle())).first_error == "the episode made no model call"
