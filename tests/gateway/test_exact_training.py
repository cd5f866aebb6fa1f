"""Choices, stored responses and prefills with a real model, whose ids seldom survive decoding and encoding."""

import pytest

from support.project import read_lines

pytestmark = pytest.mark.slow

AGENT = """
from support.endpoint import fetch

def post(url, **body):
    status, answer, _ = fetch(url, body)
    assert status == 200, answer
    return answer

def play(base_url, row):
    asked = [{"role": "user", "content": row["prompt"]}]
    start = {"role": "assistant", "content": "So:"}
    post(f"{base_url}/messages", messages=[*asked, start], max_tokens=4)
    first = post(f"{base_url}/responses", input=row["prompt"])
    post(f"{base_url}/responses", input="More", previous_response_id=first["id"])
    kept = post(f"{base_url}/chat/completions", messages=asked, n=3)["choices"][1]["message"]
    kept = {"role": "assistant", "content": kept["content"]}
    post(f"{base_url}/chat/completions", messages=[*asked, kept, {"role": "user", "content": "More"}], n=2)
"""


def test_replies_are_trained_in_their_true_context_and_can_be_rescored(project):
    project.write("agent.py", AGENT)
    project.configure(env={"main": {"agent": "agent.py:play", "reward": "rewards.py:noise"}})
    run = project.train("grpo.max_rollout_turns=5")
    assert set(run.outcomes()) == {"trained"} and max(run.column("token_mult_prob_error")) < 1.001
    for rollout in run.rollouts():
        turns = rollout["turns"]
        assert len(turns) == 8 and rollout["end_reason"] != "max_turns"
        assert len({tuple(turn["token_ids"]) for turn in turns[3:6]}) > 1
        assert turns[2]["kept"] == turns[1]["kept"] + len(turns[1]["prompt_ids"] + turns[1]["token_ids"])
    saved = min(run.path.glob("rollouts/train_*.jsonl"))
    assert [line["reward"] for line in project.rescore(saved)] == [line["reward"] for line in read_lines(saved)]
