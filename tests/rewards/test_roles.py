"""In a game with several seats, each role is compared only with itself. The values are worked out by hand."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ramet.judges.base import Comparison
from ramet.judges.panel import judged
from ramet.learner.settings import LossSettings
from ramet.records import Outcome, PromptGroupRecord, Score
from ramet.report.diagnosis import RunHistory, findings
from ramet.report.viewer.detail import _add_terms
from ramet.rewards.shaping.pipeline import Shaper
from ramet.rewards.shaping.settings import ShapingSettings
from ramet.rollout.metrics import summarize
from ramet.runs.saved_rollouts import completion_of
from ramet.training.batch import Batch, admit
from ramet.training.settings import GrpoSettings
from support.rollouts import task
from support.shaping import rollout

PLAIN = {"normalize_rewards": False, "use_leave_one_out_baseline": False}


def seat(role, reward, tokens=1):
    """Without tokens, it never had to act."""
    score = Score(reward, {} if reward is None else {"a": reward / 2, "b": reward / 2}, role=role)
    return rollout(score, *[tokens] * bool(tokens))


def games(*payoffs, forfeits=(), **shaping):
    """Of the first seat, in a zero-sum game. Where that forfeits, the second never acts."""
    seats = []
    for number, payoff in enumerate(payoffs):
        seats += [seat("first", payoff), seat("second", -payoff, tokens=int(number not in forfeits))]
    return record_of(seats, **shaping)


def record_of(seats, **shaping):
    return PromptGroupRecord(task(), Shaper(ShapingSettings.model_validate(shaping)).shape(task(), seats))


def credited(record, **grpo):
    settings = GrpoSettings.model_validate(grpo)
    group = admit(record, settings)
    Batch([group], settings, LossSettings())
    return group


def advantages(group):
    return [line["advantage"] for line in group.lines()]


def above_the_worst(group):
    assert len({each.role for each in group.rollouts}) == 1
    return [each.reward - min(group.rewards) for each in group.rollouts]


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (PLAIN, [-2, None, 1, -1, 1, -1]),
        ({"normalize_rewards": False}, [-3, None, 1.5, -1.5, 1.5, -1.5]),
        ({"std_epsilon": 0.0}, [-(3**0.5), None, *[3**0.5 / 2, -(3**0.5) / 2] * 2]),
        ({"name": "reinforce_plus_plus"}, [-2, None, 1, -1, 1, -1]),
        ({"name": "gdpo"}, [-2 / 2.4**0.5, None, *[1 / 2.4**0.5, -1 / 2.4**0.5] * 2]),
        ({"name": f"{__name__}:above_the_worst"}, [0, None, 3, 0, 3, 0]),
    ],
)
def test_each_role_has_its_own_baseline_in_which_an_idle_seat_counts(estimator, expected):
    """The first seat's mean is 1, and the second's is -1. Each has a standard deviation of the root of 3."""
    group = credited(games(-1, 2, 2, forfeits=[0]), adv_estimator=estimator)
    assert advantages(group) == pytest.approx(expected) and group.masked == {1: "idle"}


def test_a_zero_sum_game_reports_0_and_no_error():
    metrics = summarize([games(-1, -1, 2, 1, forfeits=[0, 1])])
    assert (metrics["reward"], metrics["num_unscored_rollouts"], metrics["turns_per_sample/mean"]) == (0, 0, 1)
    assert (metrics["role_reward/first"], metrics["role_reward/second"]) == (0.25, -0.25)
    assert (metrics["role_idle_rate/first"], metrics["role_idle_rate/second"]) == (0, 0.5)


def test_dynamic_sampling_wants_a_spread_within_a_role_that_has_acted():
    idle_spread = [seat("first", 1), seat("second", 0, tokens=0), seat("first", 1), seat("second", 1, tokens=0)]
    records = games(1, 1), record_of(idle_spread), games(1, -1)
    outcomes = [credited(record, use_dynamic_sampling=True).outcome for record in records]
    assert outcomes == [Outcome.NO_SIGNAL, Outcome.NO_SIGNAL, Outcome.TRAINED]


def test_a_role_with_one_rollout_has_no_baseline():
    group = credited(record_of([seat("asker", 5), seat("solver", 1), seat("solver", 0)]), adv_estimator=PLAIN)
    assert advantages(group) == [None, 0.5, -0.5] and group.masked == {0: "no_baseline"}
    alone = credited(games(1))
    assert alone.outcome is Outcome.FAILED and "num_generations_per_prompt" in alone.reason


def test_shaping_takes_a_role_at_a_time_and_only_rules_on_replies_pass_over_an_idle_seat():
    record = games(
        -1,
        2,
        forfeits=[0],
        reward_penalties={"penalize_empty_final_answer": True},
        reward_scaling={"source_min": -2.0, "source_max": 2.0, "target_min": 0.0, "target_max": 8.0},
        custom=[f"{__name__}:above_the_worst"],
    )
    assert [shaped.reward for shaped in record.shaped] == [0, 6, 6, 0]
    assert ["reward_penalties" in shaped.changes for shaped in record.shaped] == [True, False, True, True]


def test_a_judge_keeps_roles_and_leaves_an_idle_seat_without_reward_or_error():
    async def verdicts(task, responses):
        return Comparison([10.0] * len(responses), {})

    judge = SimpleNamespace(name="taste", judge=verdicts, settings=SimpleNamespace(alone=False, weight=1.0))
    seats, _ = asyncio.run(judged([judge], task(), games(-1, 2, forfeits=[0]).completions))
    found = [(each.score.role, each.reward, each.error) for each in seats]
    assert found == [("first", 9, None), ("second", None, None), ("first", 12, None), ("second", 8, None)]


def test_saved_rollouts_keep_their_roles_and_the_viewer_finds_their_baselines():
    record = games(-1, 2, 2, forfeits=[0])
    lines = list(credited(record, adv_estimator=PLAIN).lines())
    assert [completion_of(line) for line in lines] == [replace(each, shaped=None) for each in record.completions]
    assert _add_terms(lines, {"adv_estimator": PLAIN}) == "grpo"
    assert [line["baseline"] for line in lines] == [1, -1] * 3


@pytest.mark.parametrize(("roles", "is_flat"), [(["agent"], True), (["first", "second"], False)])
def test_a_game_whose_reward_stays_at_0_is_not_said_to_learn_nothing(roles, is_flat):
    history = RunHistory({})
    own = {"reward": 0, "total_reward/mean": 0, "num_rollouts": 8, "prompts/trained": 8}
    own |= {f"role_reward/{role}": 0 for role in roles}
    for step in range(1, 71):
        history.add(own | {f"env/main/{name}": own[name] for name in own} | {"split": "train", "step": step})
    assert ("flat" in {each.topic for each in findings(history)}) == is_flat
