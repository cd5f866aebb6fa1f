"""What is run again after a failure, and what is not."""

import asyncio
import socket
from collections import Counter
from types import SimpleNamespace

import aiohttp
import pytest

import ramet
from ramet.envs.functions import RewardFunction
from ramet.errors import BadInput, is_outage
from ramet.records import Completion, Sampling, Score
from ramet.rollout.retries import Retries
from ramet.rollout.settings import FailureSettings
from ramet.runtime.coroutines import cancel
from support.engines import ScriptedEngine, engine_for
from support.models import tiny_policy
from support.rollouts import manager_for, play, run, stream, task, tool_call


class Faulty(ramet.Environment):
    """Rollout 1 meets the faults in turn, where it is played or where it is scored."""

    def __init__(self, where, *faults):
        self.where, self.faults, self.calls = where, list(faults), Counter()

    async def meet(self, episode, where):
        self.calls[where, episode.index] += 1
        if where == self.where and episode.index == 1 and self.faults:
            if (fault := self.faults.pop(0)) == "hang":
                await asyncio.Event().wait()
            raise fault

    async def respond(self, episode):
        await self.meet(episode, "play")

    async def score(self, episode):
        await self.meet(episode, "score")
        return episode.index

    async def release(self, episode):
        self.calls["release", episode.index] += 1


@pytest.mark.parametrize("where", ["play", "score"])
@pytest.mark.parametrize(
    ("faults", "attempts", "fault"),
    [
        ([ConnectionError()] * 3, 4, None),
        ([ConnectionError()] * 9, 4, "infrastructure"),
        ([KeyError()], 2, None),
        ([KeyError()] * 9, 2, "data"),
        ([KeyError(), TimeoutError(), TimeoutError()], 4, None),
    ],
)
def test_each_class_has_its_budget_and_only_what_failed_runs_again(where, faults, attempts, fault):
    environment, engine = Faulty(where, *faults), ScriptedEngine()
    record = run(manager_for(environment, engine), count=3)
    assert (record.rewards, record.completions[1].fault) == ([0, 2] if fault else [0, 1, 2], fault)
    played = attempts if where == "play" else 1
    assert [environment.calls[where, index] for index in range(3)] == [1, attempts, 1]
    assert [environment.calls["release", index] for index in range(3)] == [1, played, 1]
    assert len(engine.requests) == 2 + played and len({request.seed for request in engine.requests}) == 3


@pytest.mark.parametrize("where", ["play", "score"])
@pytest.mark.slow
def test_a_rollout_that_hangs_is_cancelled_alone_and_its_group_is_filled(where):
    """Failure mode 24."""
    environment = Faulty(where, "hang")
    assert run(manager_for(environment, timeout_s=3), count=3).rewards == [0, 1, 2]
    assert [environment.calls[where, index] for index in range(3)] == [1, 2, 1]


def test_a_group_reward_sees_the_whole_group_and_no_finished_episode_calls_a_tool_again():
    effects, seen = [], []

    def pay(episode: ramet.Episode) -> str:
        """Has an effect."""
        effects.append(episode)
        if episode.index == 1 and len({each for each in effects if each.index == 1}) == 1:
            raise RuntimeError("lost") from ConnectionError()
        return "paid"

    def rank(answers, row):
        seen.append(len(answers))
        if len(seen) == 2:
            raise ConnectionError
        return range(len(answers))

    engine = ScriptedEngine(lambda prompt, _: "Done" if "paid" in prompt else tool_call("pay"))
    record = run(manager_for(RewardFunction(rank, [pay], together=True), engine, context=4000))
    assert (record.rewards, record.metrics) == ([0, 1, 2, 3], {"num_infrastructure_retries": 2})
    assert seen == [3, 4, 4] and len(effects) == len(set(effects)) == 5


def test_a_reward_that_is_declined_is_not_asked_for_again():
    calls = []
    run(manager_for(RewardFunction(lambda answers, row: calls.append(1), together=True)))
    assert calls == [1]


def test_retries_join_the_same_batches_whenever_their_faults_come():
    def records(delays):
        class Late(ramet.Environment):
            def __init__(self):
                self.failed = set()

            async def respond(self, episode):
                if episode.index == 1 and (prompt := episode.row["prompt"]) not in self.failed:
                    self.failed.add(prompt)
                    episode.close()
                    await asyncio.sleep(delays[len(prompt) - 1])
                    raise ConnectionError

            def score(self, episode):
                return 1

        manager = manager_for(Late(), engine_for(tiny_policy()), max_new_tokens=8)
        found = stream(manager, [task("Q" * (1 + index), str(index)) for index in range(3)])
        return sorted(found, key=lambda record: record.task.group_id)

    assert records([0, 0.1, 0.2]) == records([0.2, 0, 0])


def test_the_back_off_doubles_up_to_its_limit(monkeypatch):
    waits = []

    async def main():
        settings = FailureSettings(max_infra_attempts_per_prompt=5, backoff_base_s=1, max_backoff_s=5)
        with Retries(settings).budget() as budget:
            while budget.allows_another([Completion((), (), Score(), error="down", fault="infrastructure")]):
                await budget.wait()

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr("ramet.rollout.retries.asyncio", SimpleNamespace(sleep=sleep))
    asyncio.run(main())
    assert waits == [1, 2, 4, 5]


def test_a_group_that_is_cancelled_is_still_released():
    class Slow(Faulty):
        async def release(self, episode):
            releasing.set()
            await asyncio.sleep(0.05)
            await super().release(episode)

    async def main():
        job = asyncio.create_task(manager_for(environment).run(task(), 3, Sampling()))
        await releasing.wait()
        await cancel([job])

    environment, releasing = Slow("play"), asyncio.Event()
    asyncio.run(main())
    assert [environment.calls["release", index] for index in range(3)] == [1] * 3


@pytest.mark.parametrize(
    ("status", "fault"), [*((status, "infrastructure") for status in (401, 402, 403, 429, 500, 503)), (404, None)]
)
def test_an_outage_behind_a_tool_is_no_wrong_answer(status, fault):
    def fetch() -> str:
        """Asks a server."""
        raise with_status(status)

    assert play(RewardFunction(lambda answer, row: 0, [fetch]), tool_call("fetch"), max_turns=1).fault == fault


def caused(error, cause):
    error.__cause__ = cause
    return error


def with_status(status):
    return type("ApiError", (Exception,), {"response": SimpleNamespace(status_code=status)})()


@pytest.mark.parametrize(
    ("error", "outage"),
    [
        (with_status(429), True),
        (with_status(502), True),
        (with_status(404), False),
        (caused(RuntimeError(), caused(ValueError(), ConnectionRefusedError())), True),
        (caused(BadInput(), TimeoutError()), False),
        (aiohttp.ServerDisconnectedError(), True),
        (socket.gaierror(), True),
        (ZeroDivisionError(), False),
    ],
)
def test_the_classes_of_failure(error, outage):
    assert is_outage(error) == outage
