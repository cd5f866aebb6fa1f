"""What the worked examples leave out: components, settings, and the way to the loss."""

from random import Random

import pytest

from ramet import ConfigError, RunError, Score
from ramet.rewards.shaping.pipeline import Shaper
from ramet.rewards.shaping.settings import ShapingSettings
from support.engines import script_replies
from support.grading import rescored, said
from support.models import tiny_tokenizer
from support.project import read_lines
from support.rollouts import task
from support.shaping import rollout

EFFORT = {"low_string": "[brief]", "low_weight": 0.5, "low_ub": 20}
DAPO = {"max_response_length": 30, "overlong_buffer_length": 10, "overlong_buffer_penalty": 1}


def rewards_under(rules, lengths, rewards=None, row=None, **section):
    shaper = Shaper(ShapingSettings.model_validate({"length_penalty": {"default": rules, **section}}))
    group = [rollout(reward, length) for reward, length in zip(rewards or [1] * len(lengths), lengths, strict=True)]
    return [each.shaped.reward for each in shaper.shape(task(**row or {}), group)]


@pytest.mark.parametrize("seed", range(20))
def test_changes_and_components_add_up_and_shaping_twice_is_shaping_once(seed):
    random = Random(seed)
    settings = {
        "effort_levels": EFFORT,
        "reward_penalties": {"penalize_empty_final_answer": True},
        "reward_scaling": {"source_min": -1, "source_max": 2, "target_min": -3, "target_max": 5},
        "reward_shaping": random.choice([DAPO, {"stop_properly_penalty_coef": 0.5}]),
    }
    parts = [{"right": random.uniform(-2, 2), "tidy": random.random()} for _ in range(8)]
    group = [
        rollout(
            Score(sum(each.values()), each), random.randint(1, 40), answer=random.choice(["", "a"]), truncated=seed % 2
        )
        for each in parts
    ]
    shaper, marked = Shaper(ShapingSettings.model_validate(settings)), task("Add [brief]")
    once = shaper.shape(marked, group)
    assert shaper.shape(marked, once) == once
    for completion in once:
        assert list(completion.shaped.changes) == list(settings)
        assert completion.shaped.reward == pytest.approx(completion.reward + sum(completion.shaped.changes.values()))
        assert completion.shaped.reward == pytest.approx(sum(completion.shaped.components.values()))


@pytest.mark.parametrize(
    ("rules", "options", "expected"),
    [
        ({"pass_rate_length_penalty_weight": 0.3}, {"rewards": [1, 1, 0]}, [0.9, 0.8, 0]),
        ({"total_bonus": 0.1}, {"rewards": [1, 0.5, 1]}, [1, 0.5, 1]),
        (
            {"total_bonus": 0.1, "correct_reward_threshold": 0, "top_percentile": 0.7},
            {"rewards": [0.2, 1, 2]},
            [0.2, 1.1, 2],
        ),
        ({"total_bonus": 0.1}, {"rewards": [1, 0, 0]}, [1, 0, 0]),
        ({"longest_total_penalty": 5}, {}, [1, 1, 0]),
        ({"total_bonus": 0.1}, {"agent_overrides": {"main": {"longest_total_penalty": 0.5}}}, [1.1, 1, 0.5]),
        ({"total_bonus": 0.1}, {"agent_overrides": {"main": {"enabled": False}}}, [1, 1, 1]),
        ({}, {"profile_band": {"defaults": {"total": {"a": 10, "b": 30, "f": 0.5}}}}, [1, 0.75, 0.5]),
        ({"profile_band_total": False}, {"profile_band": {"defaults": {"total": {"a": 1, "b": 2, "f": 0}}}}, [1, 1, 1]),
        (
            {"profiled_length_penalty_type": "zero_over_max"},
            {"row": {"profiled_rewards": [1, 1, 0], "profiled_output_lengths": [5, 20, 99]}},
            [1, 1, 0],
        ),
        (
            {"group_total_length_penalty_coeff": 0.2, "group_length_penalty_profile_gate": True},
            {"row": {"profile_band": {"total": {"a": 19, "b": 99, "f": 0}}}},
            [1.1, 1, 0.9],
        ),
    ],
)
def test_group_length_rules(rules, options, expected):
    assert rewards_under(rules, [10, 20, 30], **options) == pytest.approx(expected)


@pytest.mark.parametrize(("allowed", "expected"), [(True, [1, 0, 0, 1]), (False, [0, 0, 0, 1])])
def test_a_model_may_open_its_own_think_tag(project, monkeypatch, allowed, expected):
    script_replies(monkeypatch, ["<think>a</think>b", "<think>a</think></think>b", "b<think>", "b"])
    project.configure(
        shaping={"reward_penalties": {"penalize_malformed_think_tag": True, "model_opens_thinking": allowed}}
    )
    project.use("def custom(answer, row):\n  return 1")
    run = project.train("grpo.max_num_steps=1", "policy.generation.max_new_tokens=40")
    assert [line["reward"] for line in run.rollouts()] == expected * 3


def test_think_tags_that_are_single_tokens_are_counted_by_id():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    settings = ShapingSettings.model_validate({"reward_penalties": {"penalize_malformed_think_tag": True}})
    texts = [("<think>", "a</think>b", 1), ("<think>", "ab", 0), ("q", "<think>a</think>b", 1), ("q", "<think>a", 0)]
    group = [rollout(1, ids=(tokenizer.encode(prompt), tokenizer.encode(text)[1:])) for prompt, text, _ in texts]
    assert [each.shaped.reward for each in Shaper(settings, tokenizer).shape(task(), group)] == [r for *_, r in texts]


def test_a_faulty_turn_alone_gets_the_override_before_clipping(project, monkeypatch):
    script_replies(monkeypatch, ["ok", "<tool_call>", "x<think>", "ok"], then="fine")
    project.use(
        """
        import ramet

        class custom(ramet.Environment):
            async def respond(self, episode):
                return "Again" if len(episode.messages) == 2 else None

            def score(self, episode):
                return 1
        """,
        "type",
    )
    project.configure(shaping={"invalid_tool_call_advantage": -5, "malformed_thinking_advantage": -2})
    run = project.train("grpo={max_num_steps: 1, advantage_clip_low: -4}", "policy.generation.max_new_tokens=40")
    assert [line["advantage"] for line in run.rollouts()] == [0, [-4] * 12 + [0] * 5, [-2] * 9 + [0] * 5, 0] * 3
    assert run.outcomes() == ["trained"] * 3 and run.column("grad_norm")[0] > 0
    assert (run.column("invalid_tool_call_rate"), run.column("num_malformed_thinking")) == ([1 / 8], [3])


def test_shaping_reaches_gdpo_and_dynamic_sampling_but_not_the_reported_reward(project, monkeypatch):
    script_replies(monkeypatch, ["a", "aaa", "aaaaa", "aaaaaaa"])
    project.use("def custom(answer, row):\n  return {'right': 0.75, 'tidy': 0.25}")
    project.configure(shaping={"effort_levels": EFFORT | {"low_string": "Row"}})
    grpo = "grpo={max_num_steps: 1, use_dynamic_sampling: true, adv_estimator: {name: gdpo}}"
    run = project.train(grpo, "policy.generation.max_new_tokens=40")
    advantages = [line["advantage"] for line in run.rollouts()[:4]]
    assert advantages == sorted(set(advantages), reverse=True) and len(advantages) == 4
    assert (run.column("reward"), run.column("shaped_reward")) == ([1], [pytest.approx(1.375)])


def test_rescore_shows_what_another_shaping_would_have_done(project, caplog):
    saved = project.train("shaping.reward_scaling.target_max=10").path / "rollouts" / "train_000001.jsonl"
    lines = project.rescore(saved, "shaping.reward_scaling.target_min=-1")
    for old, new in zip(read_lines(saved), lines, strict=True):
        assert (new["previous_reward"], new["reward"]) == pytest.approx(
            (10 * old["raw_reward"], 2 * old["raw_reward"] - 1)
        )
    assert "after shaping (reward_scaling " in caplog.text


def test_a_length_that_is_not_known_is_never_taken_for_zero():
    line = {
        "responses_create_params": {"input": "[brief]"},
        "expected_answer": "a",
        "response": {"output": [said("a")]},
    }
    environment, shaping = {"type": "string_match"}, {"reward_shaping": DAPO}
    with pytest.raises(RunError, match="neither token ids nor a usage count"):
        rescored(environment, [line], shaping=shaping)
    line["response"]["usage"] = {"output_tokens": 25}
    assert rescored(environment, [line], shaping=shaping)[0]["shaping"] == {"reward_shaping": -0.5}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("shaping.effort_levels.low_ub=0", "low_ub: should be greater than 0"),
        ("shaping.effort_levels.low_wieght=1", "did you mean shaping.effort_levels.low_weight"),
        ("grpo.reward_scaling.enabled=true", "did you mean shaping.reward_scaling"),
        ("shaping.reward_scaling.source_max=0", "source_max: must be above source_min"),
        ("shaping.reward_shaping.max_response_length=9", "overlong_buffer_length: is required"),
        ("shaping.reward_shaping={stop_properly_penalty_coef: 0, max_response_length: 9}", "has no effect with stop"),
        ("shaping.length_penalty.agent_overrides.mian.total_bonus=1", "mian: is none of the environments"),
        ("shaping.length_penalty.default.total_zmad_penalty=1", "must be set together"),
        ("shaping.length_penalty.default.profiled_length_penalty=1", "line 1: for main, profiled_rewards and"),
    ],
)
def test_wrong_shaping_is_refused_before_the_model_loads(project, override, message):
    project.write_rows("train.jsonl", [{"prompt": "a", "profiled_rewards": [1], "profiled_output_lengths": []}])
    with pytest.raises(ConfigError, match=message):
        project.train(override, "policy.model_name=never/loaded")


def test_a_clamp_that_erases_a_bonus_gets_a_warning(project):
    project.configure(shaping={"effort_levels": EFFORT, "reward_scaling": {}})
    assert "erases the bonuses" in project.train("grpo.max_num_steps=1").log()
