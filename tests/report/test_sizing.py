"""The advice of `ramet check` on the group size and the prompts of a step."""

from random import Random

import pytest

from ramet.records import Completion, PromptGroupRecord, Reply, Score, Shaped, Turn
from ramet.report.sizing import PassRates, sizing_lines
from ramet.training.settings import GrpoSettings
from support.rollouts import task


def groups_of(random, alpha, beta, count, size):
    rates = [random.betavariate(alpha, beta) for _ in range(count)]
    return [[float(random.random() < rate) for _ in range(size)] for rate in rates]


@pytest.mark.parametrize(("alpha", "beta"), [(0.2, 0.2), (0.5, 10), (8, 0.4), (3, 3)])
def test_groups_of_eight_predict_the_spread_of_other_sizes(alpha, beta):
    random = Random(0)
    fitted = PassRates.fit(groups_of(random, alpha, beta, 200, 8))
    for size in (4, 32):
        found = sum(len(set(group)) > 1 for group in groups_of(random, alpha, beta, 2000, size)) / 2000
        assert fitted.spread(size) == pytest.approx(found, abs=0.09)


def advice(groups, prompt_tokens, answer_tokens, **settings):
    records = []
    for number, rewards in enumerate(groups):
        completions = []
        for index, reward in enumerate(rewards):
            turn = Turn([number] * prompt_tokens, [index] * (answer_tokens + 1), (), (), "length")
            completions.append(
                Completion((), (Reply({}, turn),), Score(reward), "completed", shaped=Shaped(reward, {}))
            )
        records.append(PromptGroupRecord(task(), tuple(completions)))
    return "\n".join(sizing_lines(records, GrpoSettings(num_generations_per_prompt=8, **settings)))


RARE = [[1.0] + [0.0] * 7] * 3 + [[0.0] * 8] * 13


def test_cheap_rollouts_of_long_prompts_call_for_larger_groups():
    text = advice(RARE, 1000, 2, num_prompts_per_step=2)
    assert "A prompt costs 1,000 distinct tokens, and a rollout 2.0" in text
    assert "Set grpo.num_generations_per_prompt to 64" in text and "Raise grpo.num_prompts_per_step to 4" in text


def test_long_answers_to_prompts_that_are_solved_or_hopeless_call_for_smaller_groups():
    text = advice([[0.0] * 8] * 7 + [[1.0] * 8] * 7 + [[0.0, 1.0] * 4] * 2, 10, 500, num_prompts_per_step=64)
    assert "Set grpo.num_generations_per_prompt to 4" in text and "Keep grpo.num_prompts_per_step at 64" in text


def test_rewards_that_always_differ_need_no_change():
    random = Random(0)
    text = advice([[random.random() for _ in range(8)] for _ in range(10)], 10, 500, num_prompts_per_step=2)
    assert "Keep grpo.num_generations_per_prompt at 8. Keep grpo.num_prompts_per_step at 2." in text


def test_there_is_no_advice_without_evidence():
    assert not advice(RARE[:7], 10, 10) and not advice(RARE[3:], 10, 10)
