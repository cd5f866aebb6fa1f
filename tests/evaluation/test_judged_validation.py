"""A judged environment is validated by its win rate against answers that do not change."""

import pytest

import ramet
from support.engines import script_replies
from support.judging import judge_at, prefers_longer, rewards, shown
from support.project import read_lines

WIN_RATE = "env/main/judge/long/win_rate"


@pytest.fixture
def chat(project, endpoint):
    endpoint.script = prefers_longer
    project.configure(env={"main": {}}, judges={"long": judge_at(endpoint)})
    project.configure(data={"train": "train.jsonl", "validation": "held-out.jsonl"})
    return project


def test_against_the_rows_own_answers(chat, endpoint, monkeypatch):
    script_replies(monkeypatch, ["bb"])
    rows = [{"prompt": "Question", "reference_answer": text} for text in ("a", "c", "dd", "eee")]
    chat.write_rows("held-out.jsonl", rows)
    run = chat.evaluate("shaping.reward_scaling.target_max=2")
    assert [line["raw_reward"] for line in run.rollouts("validation")] == [1, 1, 0.5, 0]
    assert [run.column(name, "validation") for name in ("reward", WIN_RATE, "shaped_reward")] == [
        [0.625],
        [0.625],
        [1.25],
    ]
    assert not (run.path / "references.jsonl").exists() and "<reference>" not in str(endpoint.requests)
    assert rewards(chat.rescore(run.path / "rollouts" / "validation_000000.jsonl")) == [1, 1, 0.5, 0]


def test_against_the_starting_model_for_good(chat, endpoint, monkeypatch):
    """Through a resume and a later evaluation, and the best checkpoint is chosen by it."""
    settings = ["grpo.val_period=1", f"checkpointing={{save_period: 1, metric_name: 'val:{WIN_RATE}'}}"]
    script_replies(monkeypatch, ["bb", "ccc"])
    chat.train(*settings, "grpo.max_num_steps=1")
    script_replies(monkeypatch, ["a"])
    run = chat.train(*settings)
    assert [line["answer"] for line in read_lines(run.path / "references.jsonl")] == ["bb"] * 4
    assert run.column(WIN_RATE, "validation") == [1, 0] and ramet.export(run.path, "best") == 1

    endpoint.requests.clear()
    later = chat.evaluate("run_dir=later", "policy.model_name=run/checkpoints/step_2/model")
    assert later.column(WIN_RATE, "validation") == [0] and "judged against itself" not in later.log()
    assert {shown(request) for request in endpoint.requests} == {("a", "bb"), ("bb", "a")}


def test_an_evaluation_takes_its_opponents_from_its_baseline_or_says_that_it_has_none(chat, endpoint):
    endpoint.script = lambda r: (
        prefers_longer(r) if r["model"] == "judge" else {"old": "a", "scripted": "bb"}[r["model"]]
    )
    chat.ask(endpoint)
    assert chat.evaluate("eval.baseline=old").column(WIN_RATE, "validation") == [1]
    alone = chat.evaluate("run_dir=alone")
    assert alone.column(WIN_RATE, "validation") == [0.5] and "judged against itself" in alone.log()


@pytest.mark.parametrize(
    ("judge", "reply"),
    [
        ({"type": "genrm_compare", "answer_bonus": 1, "group_answer_length_penalty_coeff": 1}, '{"score_1": 3}'),
        ({"comparison_strategy": "all_pairs", "both_orders": False}, "<answer>1</answer>"),
    ],
)
def test_neither_brevity_nor_position_wins_a_duel(chat, endpoint, monkeypatch, judge, reply):
    script_replies(monkeypatch, ["a"])
    endpoint.script = lambda _: reply
    chat.configure(judges={"long": judge_at(endpoint) | judge})
    chat.write_rows("held-out.jsonl", [{"prompt": "Question", "reference_answer": "bb", "expected_answer": "Gold"}])
    assert chat.evaluate().column(WIN_RATE, "validation") == [0.5] and "Gold" in str(endpoint.requests[0])


def test_gyms_form_of_an_evaluation_keeps_its_opponents(chat, monkeypatch):
    script_replies(monkeypatch, ["bb"])
    chat.write_rows("held-out.jsonl", [{"prompt": "Question", "reference_answer": "a"}])
    chat.evaluate("eval.gym_output=out.jsonl")
    assert rewards(chat.rescore("out.jsonl")) == [1]
