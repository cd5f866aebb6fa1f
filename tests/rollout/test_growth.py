"""Groups that grow while all their rollouts fail."""

import asyncio
from collections import Counter
from random import Random

import pytest

import ramet
from ramet.envs.functions import RewardFunction
from ramet.records import Sampling
from ramet.rollout.growth import Growth
from ramet.rollout.retries import Retries
from ramet.rollout.settings import FailureSettings
from support.engines import ScriptedEngine
from support.rollouts import manager_for, task

GROWTH = Growth(max_size=64, max_cost=1.5, success_reward=1.0)
PROMPT = "A question of some length. " * 3


class ByIndex(ramet.Environment):
    def __init__(self, reward):
        self.reward, self.released = reward, []

    def score(self, episode):
        return self.reward(episode.index)

    def release(self, episode):
        self.released.append(episode.index)


def grow(environment, reply=lambda call: "no", growth=GROWTH):
    engine = ScriptedEngine(lambda prompt, call: reply(call))
    manager = manager_for(environment, engine, max_new_tokens=40)
    manager.retries = Retries(FailureSettings(backoff_base_s=0), batch_wait_s=5)
    return asyncio.run(manager.run(task(PROMPT), 4, Sampling(), growth=growth)), engine


def distinct_tokens(completions):
    paths = [(*turn.prompt_ids, *turn.token_ids) for each in completions for turn in each.turns]
    return len({path[:length] for path in paths for length in range(1, len(path))})


@pytest.mark.parametrize(
    ("reward", "size"),
    [(lambda index: 1, 4), (lambda index: index == 2, 4), (lambda index: index / 10, 4), (lambda index: 0.5, 64)],
    ids=["solved", "one success", "partial credit", "equal and short of success"],
)
def test_only_a_group_that_has_failed_alike_grows(reward, size):
    environment = ByIndex(reward)
    record, engine = grow(environment)
    assert record.rewards == [reward(index) for index in range(size)]
    assert record.metrics["num_added_rollouts"] == size - 4 and len(record.first_round.completions) == 4
    assert sorted(environment.released) == list(range(size))
    assert len({request.seed for request in engine.requests}) == size


def test_a_group_stops_with_the_round_that_finds_a_success():
    def reply(call):
        return f"{call} is wrong" if call < 4 else "no"

    in_vain, _ = grow(ByIndex(lambda index: 0), reply)
    lucky, _ = grow(ByIndex(lambda index: index == 5), reply)
    assert 5 < len(lucky.completions) < 16 and len(in_vain.completions) == 64


@pytest.mark.parametrize("seed", range(6))
def test_rollouts_that_share_nothing_use_the_budget_up(seed):
    random = Random(seed)
    length, growth = random.randint(4, 12), Growth(64, random.uniform(1.5, 3), 1.0)
    record, _ = grow(ByIndex(lambda index: 0), lambda call: chr(48 + call) * length, growth)
    budget = growth.max_cost * distinct_tokens(record.completions[:4])
    assert budget - 2 * length < distinct_tokens(record.completions) <= budget


def test_a_later_round_is_retried_and_a_lost_rollout_ends_the_growth():
    calls = Counter()

    def flaky(index):
        calls[index] += 1
        if index == 6 and calls[index] == 1:
            raise ConnectionError
        return index == 6

    record, _ = grow(ByIndex(flaky))
    assert record.rewards == [index == 6 for index in range(len(record.completions))] and 1 in record.rewards
    assert calls.most_common(2)[0] == (6, 2) and record.metrics["num_infrastructure_retries"] == 1
    assert len(grow(ByIndex(lambda index: None if index else 0))[0].completions) == 4


def test_a_group_waits_with_its_next_round_for_one_that_is_slower_than_the_batch_wait():
    scored = []

    async def reward(answer, row):
        await asyncio.sleep(row["delay"])
        scored.append(row["delay"])
        return float(row["delay"] > 0)

    async def both():
        manager = manager_for(RewardFunction(reward), ScriptedEngine(lambda prompt, call: "no"))
        manager.retries = Retries(FailureSettings(), batch_wait_s=0.01)
        tasks = [task(PROMPT, group_id=str(delay), delay=delay) for delay in (0, 0.2)]
        await asyncio.gather(*(manager.run(each, 4, Sampling(), growth=GROWTH) for each in tasks))

    asyncio.run(both())
    assert scored == [0] * 4 + [0.2] * 4 + [0] * 60


def test_a_group_that_is_scored_together_keeps_its_size():
    record, _ = grow(RewardFunction(lambda answers, row: [0] * len(answers), together=True))
    assert record.rewards == [0] * 4
