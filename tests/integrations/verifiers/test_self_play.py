"""A zero-sum game with two trained seats, on the real library."""

import pytest

from support import vf
from support.engines import script_replies

pytestmark = vf.needs("v1")

GAME = """
from contextlib import AsyncExitStack
import verifiers.v1 as vf

__all__ = ["Bidding", "Tables"]

class Tables(vf.Taskset[vf.Task]):
    def load(self):
        return [vf.Task(vf.TaskData(name=str(number), prompt=None)) for number in range(3)]

class Seats(vf.EnvConfig):
    first: vf.AgentConfig = vf.AgentConfig()
    second: vf.AgentConfig = vf.AgentConfig()
    seats_all: bool = True

class Bidding(vf.Env[Seats]):
    '''The second seat pays the first its bid. A first that names no number forfeits 1, and the second never acts.'''

    async def run(self, task, agents):
        async with AsyncExitStack() as table:
            seats = [await table.enter_async_context(agents.first.interaction(task))]
            if self.config.seats_all:
                seats.append(await table.enter_async_context(agents.second.interaction(task)))
            bid = (await seats[0].turn(f"Bid at table {task.data.name}")).last_reply
            if bid.isdigit():
                await seats[1].turn(f"Pay {bid}")
        payoff = int(bid) if bid.isdigit() else -1
        for seat, reward in zip(seats, (payoff, -payoff)):
            seat.trace.record_reward("payoff", reward)
"""


def test_each_seat_trains_against_its_own_baseline_and_a_forfeit_is_no_error(project, monkeypatch):
    script_replies(monkeypatch, ["no", "2", "2"])
    project.configure(env={"vf": vf.entry("v1", project.write("bidding.py", GAME), rollouts_per_episode=2)}, data={})
    estimator = "grpo.adv_estimator={normalize_rewards: false, use_leave_one_out_baseline: false}"
    run = project.train("grpo={num_generations_per_prompt: 5, max_num_steps: 1}", estimator)

    lines = run.rollouts()
    assert [line["role"] for line in lines] == ["first", "second"] * 9 and run.outcomes() == ["trained"] * 3
    found = {(line["role"], line["reward"], line["advantage"], line["masked"], line["error"]) for line in lines}
    assert found == {
        ("first", -1, -2, None, None),
        ("second", 1, None, "idle", None),
        ("first", 2, 1, None, None),
        ("second", -2, -1, None, None),
    }
    (metrics,) = run.metrics()
    assert (metrics["reward"], metrics["num_unscored_rollouts"], metrics["role_reward/second"]) == (0, 0, -1)
    assert metrics["grad_norm"] > 0


@pytest.mark.thorough
@pytest.mark.parametrize(("seats_all", "rewards"), [(True, [-1, 1]), (False, [-1, None])])
def test_evaluation_and_rescoring_take_whole_games_even_with_a_seat_left_empty(project, endpoint, seats_all, rewards):
    game = project.write("bidding.py", GAME)
    project.configure(env={"vf": vf.entry("v1", game, {"seats_all": seats_all}, rollouts_per_episode=2)}, data={})
    project.ask(endpoint)
    run = project.evaluate()
    assert [(line["reward"], line["error"]) for line in run.rollouts("validation")] == [(x, None) for x in rewards] * 3
    assert run.column("num_unscored_rollouts", "validation") == [0]
    assert run.column("reward", "validation") == [0 if seats_all else -1]
    (saved,) = run.path.glob("rollouts/validation_*")
    assert [(line["role"], line["reward"]) for line in project.rescore(saved)] == [
        *zip(("first", "second"), rewards, strict=True)
    ] * 3
