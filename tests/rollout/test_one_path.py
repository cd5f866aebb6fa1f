"""Failure mode 26: the same rollouts get the same rewards, wherever and however they are run."""

import re
from copy import deepcopy

import pytest

from support.counting import ROWS
from support.engines import script_replies
from support.families import every_family, under
from support.judging import judge_at, prefers_longer
from support.rollouts import tool_call

ANSWERS = {1: "Done", 2: "Done so", 3: "", 4: "Done, and at length"}
FLAKY = """
from ramet.envs.builtin.counter import Counter

class custom(Counter):
    seen = set()

    def fail_once(self, episode, where):
        key = episode.row["id"], episode.index, where
        if episode.index == {"play": 1, "score": 2}[where] and key not in self.seen:
            self.seen.add(key)
            raise ConnectionError(where)

    async def rollout(self, episode):
        await super().rollout(episode)
        self.fail_once(episode, "play")

    def score(self, episode):
        self.fail_once(episode, "score")
        return float(episode.state["count"] == episode.row["expected_count"])
"""


@pytest.fixture
def shaped(counting, endpoint, monkeypatch):
    """Each rollout adds 1, 2, 3 or 4, and then gives the answer that goes with that."""
    rows = []
    for index, text in enumerate(["Add 1 [brief]", "Add 2", "Add 3"]):
        rows.append(deepcopy(ROWS[0]) | {"id": index, "expected_count": 5 + index})
        rows[-1]["responses_create_params"]["input"][0]["content"] = text
    counting.write_rows("train.jsonl", rows)
    openings = [tool_call("increment_counter", count=count) for count in ANSWERS]
    script_replies(monkeypatch, openings, lambda prompt: ANSWERS[int(re.search(r'"count": ?(\d)', prompt)[1])])
    endpoint.script = prefers_longer
    counting.configure(
        judges={"long": judge_at(endpoint, comparison_strategy="all_pairs", weight=0.1, validation="group")},
        shaping={
            "effort_levels": {"low_string": "[brief]", "low_weight": 1, "low_ub": 160},
            "reward_penalties": {"penalize_empty_final_answer": True},
            "reward_scaling": {"source_min": -1, "source_max": 3, "target_min": -2, "target_max": 6},
            "reward_shaping": {"max_response_length": 95, "overlong_buffer_length": 10, "overlong_buffer_penalty": 1},
        },
        grpo={"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "val_num_generations_per_prompt": 4},
    )
    return counting


def expected():
    """Worked out from the rules, as {(row, answer): (raw reward, shaped reward)}."""
    # The judge is shown an empty answer as "None", which is as long as "Done".
    judge = {1: -2, 2: 1, 3: -2, 4: 3}
    results = {}
    for row in range(3):
        for count, answer in ANSWERS.items():
            raw = (count == row + 1) + 0.1 * judge[count]
            length = len(tool_call("increment_counter", count=count)) + len(answer) + 2
            reward = raw * (2 - length / 160) if row == 0 and raw > 0 else raw
            reward = 2 * (reward if answer else min(reward, 0)) - min(1, max(0, length - 85) / 10)
            results[row, answer] = pytest.approx((raw, reward))
    return results


def found(lines):
    assert len(lines) == 12
    return {(line["row"]["id"], line["answer"]): (line["raw_reward"], line["reward"]) for line in lines}


every_lag = pytest.mark.parametrize(
    "lag", ["grpo.max_trajectory_age_steps=0", "grpo={max_trajectory_age_steps: 2, straggler_factor: null}"]
)


@every_lag
def test_training_validation_eval_and_rescore(shaped, lag):
    run = shaped.train(lag, "data.validation=train.jsonl", "grpo.val_at_end=true")
    assert found(run.rollouts()) == found(run.rollouts("validation")) == expected()
    assert found(shaped.evaluate("run_dir=evaluated").rollouts("validation")) == expected()
    assert found(shaped.rescore(run.path / "rollouts" / "train_000001.jsonl")) == expected()
    for split in ("train", "validation"):
        raw, reward = (sum(values) / 12 for values in zip(*found(run.rollouts()).values(), strict=True))
        assert run.column("reward", split) + run.column("shaped_reward", split) == pytest.approx([raw, reward])


@every_lag
def test_a_retried_attempt(shaped, endpoint, lag):
    shaped.use(FLAKY, "type")
    run = shaped.train(lag, "grpo.num_prompts_per_step=1")
    assert found(run.rollouts()) == expected()
    assert run.column("num_infrastructure_retries") == [1] * 3 and len(endpoint.requests) == 3 * 12


@every_family
@pytest.mark.slow
def test_each_family(shaped, environments):
    with under(shaped, environments):
        assert found(shaped.train().rollouts()) == expected()
