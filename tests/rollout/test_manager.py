"""One task in, one record out."""

import asyncio
import threading
from dataclasses import replace
from random import Random

import pytest

from ramet import Environment, RunError
from ramet.envs.functions import RewardFunction
from ramet.records import Prompt
from ramet.rollout.metrics import summarize
from support.engines import ScriptedEngine, engine_for
from support.models import tiny_policy
from support.rollouts import manager_for, run, stream, task

BY_LENGTH = RewardFunction(lambda answer, row: len(answer))


class Chat(Environment):
    """Replies to the model once, after a wait that differs from run to run."""

    def __init__(self, reply="Go on", seed=0):
        self.reply, self.random = reply, Random(seed)

    async def rollout(self, episode):
        await episode.generate()
        await asyncio.sleep(self.random.random() / 30)
        episode.messages.append({"role": "user", "content": self.reply})
        await episode.generate()

    def score(self, episode):
        return len(episode.answer)


def without_logprobs(record):
    def cleared(completion):
        return replace(completion, replies=[(r.message, replace(r.turn, logprobs=())) for r in completion.replies])

    return replace(record, completions=list(map(cleared, record.completions)))


def logprobs(record):
    return [value for completion in record.completions for turn in completion.turns for value in turn.logprobs]


@pytest.mark.parametrize("batch_wait_s", [20.0, None], ids=["deterministic", "free-running"])
@pytest.mark.parametrize("environment", [BY_LENGTH, Chat()], ids=["one turn", "two turns"])
def test_a_prompt_gives_the_same_record_alone_and_in_a_batch(environment, batch_wait_s):
    def manager():
        engine = engine_for(tiny_policy(), end_ids=range(30))
        return manager_for(environment, engine, batch_wait_s=batch_wait_s, max_new_tokens=10)

    tasks = [task("Question " + "?" * index, f"group-{index}") for index in range(5)]
    batch = {record.task.group_id: record for record in stream(manager(), tasks)}
    for each in tasks:
        alone, together = run(manager(), each), batch[each.group_id]
        assert len({completion.answer for completion in alone.completions}) > 1
        assert without_logprobs(together) == without_logprobs(alone)
        assert logprobs(together) == pytest.approx(logprobs(alone), abs=1e-4)


def test_timing_changes_no_bit_of_a_deterministic_batch():
    def records(timing, seed=0):
        manager = manager_for(Chat(seed=timing), engine_for(tiny_policy()), max_new_tokens=6, seed=seed)
        found = stream(manager, [task("Q" * (1 + index), str(index)) for index in range(4)])
        return sorted(found, key=lambda record: record.task.group_id)

    assert records(timing=1) == records(timing=2) != records(timing=1, seed=1)


def test_a_group_is_one_call_and_keeps_its_order_whatever_finishes_first():
    calls = []

    class Backwards(Environment):
        async def run_rollouts(self, episodes):
            calls.append(len(episodes))
            return await super().run_rollouts(episodes)

        async def score(self, episode):
            await asyncio.sleep((4 - episode.index) / 100)
            return episode.index

    record = run(manager_for(Backwards()))
    assert calls == [4]
    assert [(each.answer, each.reward) for each in record.completions] == [(f"reply {n}", n) for n in range(4)]
    assert summarize([record])["reward"] == 1.5 and summarize([record])["gen_tokens_per_sample/max"] == 8


def test_a_blocked_scorer_holds_up_neither_sampling_nor_other_groups():
    others_done = threading.Event()

    class Blocking(Environment):
        async def rollout(self, episode):
            for _ in range(episode.row["turns"]):
                await episode.generate()

        def score(self, episode):
            if episode.row["turns"] == 1:
                return float(others_done.wait(10))
            threading.Timer(0.2, others_done.set).start()
            return 2.0

    records = stream(manager_for(Blocking()), [task("a", "blocked", turns=1), task("b", "free", turns=3)])
    assert [(record.task.group_id, record.rewards) for record in records] == [("free", [2] * 4), ("blocked", [1] * 4)]


def test_a_group_reward_sees_the_answers_to_one_prompt_and_no_others():
    seen = []

    async def rank(answers, row):
        seen.append((row["prompt"], answers))
        return range(len(answers))

    engine = ScriptedEngine(lambda prompt, call: str(call))
    records = stream(
        manager_for(RewardFunction(rank, together=True), engine), [task("same", "a"), task("same", "b")], count=2
    )
    assert sorted(seen) == [("same", ["0", "1"]), ("same", ["2", "3"])]
    assert [record.rewards for record in records] == [[0, 1], [0, 1]]


def test_episodes_cannot_change_each_others_row():
    def reward(answer, row):
        row["notes"].append(answer)
        return len(row["notes"])

    record = run(manager_for(RewardFunction(reward)), task(notes=[]))
    assert record.rewards == [1] * 4 and record.task.row["notes"] == []


@pytest.mark.parametrize(
    ("setting", "row_limit", "expected"), [(None, None, 90), (500, None, 90), (20, None, 20), (20, 5, 5), (5, 20, 5)]
)
def test_a_turn_gets_the_least_of_its_limits(setting, row_limit, expected):
    manager = manager_for(BY_LENGTH, ScriptedEngine(lambda *_: "x" * 999), context=100, max_new_tokens=setting)
    limited = replace(task(), prompt=Prompt(task("ab").prompt.messages, max_new_tokens=row_limit))
    (completion,) = run(manager, limited, count=1).completions
    assert len(completion.turns[0].prompt_ids) == 10
    assert (completion.num_sampled, completion.truncated) == (expected, True)


def test_an_episode_that_outgrows_the_context_keeps_its_turns_and_is_scored():
    """Failure mode 7."""
    record = run(manager_for(Chat("x" * 100)), task("q" * 190))
    assert [(len(each.turns), each.truncated, each.reward) for each in record.completions] == [(1, True, 7)] * 4


@pytest.mark.parametrize("environment", [BY_LENGTH, RewardFunction(lambda answers, row: [1] * 4, together=True)])
def test_a_prompt_beyond_the_context_is_skipped_and_never_cut(environment):
    """Failure mode 7."""
    engine = ScriptedEngine()
    record = run(manager_for(environment, engine), task("q" * 300))
    assert record.skipped == "the prompt has 308 tokens, and the context holds 256"
    assert not record.completions and not engine.requests


def test_episodes_that_wait_for_each_other_are_let_through_with_a_warning(caplog):
    class OneByOne(Environment):
        async def run_rollouts(self, episodes):
            return [len(await episode.generate()) for episode in episodes]

    assert run(manager_for(OneByOne(), batch_wait_s=0.05)).rewards == [7] * 4
    assert "deterministic: false" in caplog.text


def test_an_engine_failure_ends_the_run_even_if_the_environment_swallows_it():
    def broken(prompt, call):
        raise RunError("out of memory")

    with pytest.raises(RunError, match="out of memory"):
        run(manager_for(BY_LENGTH, ScriptedEngine(broken)))
